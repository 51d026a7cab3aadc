import { join } from "node:path";
import pMap from "p-map";
import { range } from "../../../core/math.js";
import { Random } from "../../../core/random.js";
import {
  computeBodyBounds,
  type LimbAngles,
  type Posture,
  type ProjectedBody,
  positionBody,
  projectBody,
  sampleBodyProportions,
} from "../../../data/synthetic/body-model.js";
import { createSceneRenderer } from "../../../data/synthetic/scene-renderer.js";
import { writeAtomically } from "../../../formats/files.js";
import { renderSvg } from "../../../media/canvas.js";
import { writeImage } from "../../../media/images.js";
import { SKELETONS } from "../../../runtime/pose/skeleton.js";

/** The range, in degrees, from which each angle of a limb is sampled uniformly. */
type LimbAngleRanges = Readonly<Record<keyof LimbAngles, readonly [min: number, max: number]>>;

const ARM_POSES = {
  hanging: { swing: [-20, 25], spread: [12, 45], twist: [-30, 20], bend: [5, 50] },
  pumping: { swing: [-50, 50], spread: [15, 40], twist: [-35, 10], bend: [60, 110] },
  reaching: { swing: [-15, 30], spread: [55, 115], twist: [0, 90], bend: [0, 35] },
  flexing: { swing: [-10, 20], spread: [60, 110], twist: [60, 100], bend: [50, 105] },
  raised: { swing: [-20, 10], spread: [120, 160], twist: [50, 100], bend: [0, 35] },
  handOnHip: { swing: [-15, 5], spread: [35, 55], twist: [-90, -65], bend: [70, 100] },
} as const satisfies Record<string, LimbAngleRanges>;

const LEG_POSES = {
  standing: { swing: [-8, 12], spread: [0, 14], twist: [0, 25], bend: [0, 18] },
  wide: { swing: [-5, 15], spread: [16, 34], twist: [10, 40], bend: [0, 20] },
  crouching: { swing: [25, 50], spread: [22, 40], twist: [-5, 20], bend: [55, 85] },
  leading: { swing: [35, 75], spread: [8, 28], twist: [-10, 15], bend: [40, 95] },
  trailing: { swing: [-35, -10], spread: [6, 20], twist: [-15, 5], bend: [10, 65] },
  kicking: { swing: [5, 45], spread: [40, 75], twist: [10, 60], bend: [0, 40] },
} as const satisfies Record<string, LimbAngleRanges>;

/** The legs are sampled as a pair that can support the body. The arms are sampled independently. */
const STANCES = [
  [LEG_POSES.standing, LEG_POSES.standing],
  [LEG_POSES.wide, LEG_POSES.wide],
  [LEG_POSES.crouching, LEG_POSES.crouching],
  [LEG_POSES.crouching, LEG_POSES.wide],
  [LEG_POSES.leading, LEG_POSES.trailing],
  [LEG_POSES.leading, LEG_POSES.standing],
  [LEG_POSES.kicking, LEG_POSES.standing],
] as const;

const IMAGE_LENGTH = 128;
const IMAGE_SIZE = { width: IMAGE_LENGTH, height: IMAGE_LENGTH };
/** Enough concurrent writes to saturate sharp's threads and the disk, without one open file for every image. */
const WRITE_CONCURRENCY = 32;
const COCO_VISIBLE_FLAG = 2;
const PERSON_CATEGORY = {
  id: 1,
  name: "person",
  keypoints: SKELETONS.lsp.joints,
  skeleton: SKELETONS.lsp.limbs.map(([from, to]) => [from + 1, to + 1]),
};

const getFileName = (imageId: number): string => `${imageId}.jpg`;
const roundToHundredths = (value: number): number => Math.round(100 * value) / 100;

function samplePosture(random: Random): Posture {
  const sampleItem = <T>(items: readonly T[]): T => items[random.integer(items.length)];
  const sampleLimb = ({ swing, spread, twist, bend }: LimbAngleRanges): LimbAngles => ({
    swing: random.uniform(...swing),
    spread: random.uniform(...spread),
    twist: random.uniform(...twist),
    bend: random.uniform(...bend),
  });
  const sampleArm = (): LimbAngles => sampleLimb(sampleItem(Object.values(ARM_POSES)));
  const [left, right] = random.toShuffled<LimbAngleRanges>(sampleItem(STANCES)).map(sampleLimb);
  // The torso tilts away from the more abducted leg, which keeps the other leg under the body.
  const balanceTilt = 0.3 * (left.spread - right.spread);
  return {
    lean: random.uniform(-5, 22),
    tilt: balanceTilt + random.uniform(-9, 9),
    twist: random.uniform(-15, 15),
    arms: { left: sampleArm(), right: sampleArm() },
    legs: { left, right },
  };
}

/** Samples a body in a sports pose. It always faces the camera, so that left and right are unambiguous in the image. */
function sampleAthlete(random: Random): ProjectedBody {
  const view = { azimuth: random.uniform(-50, 50), elevation: random.uniform(0, 12) };
  return projectBody(sampleBodyProportions(random), samplePosture(random), view);
}

/** Scales and translates `body` so that it is fully inside the image and near its center. */
function fitBodyToImage(body: ProjectedBody, random: Random): ProjectedBody {
  const { center, width, height } = computeBodyBounds(body);
  const scale = (random.uniform(0.72, 0.84) * IMAGE_LENGTH) / Math.max(width, height);
  const sampleCenter = (): number => random.uniform(0.45, 0.55) * (IMAGE_LENGTH - 1);
  return positionBody(body, scale, { x: sampleCenter() - scale * center.x, y: sampleCenter() - scale * center.y });
}

function createAnnotation(body: ProjectedBody, imageId: number): object {
  const { center, width, height } = computeBodyBounds(body);
  return {
    id: imageId,
    image_id: imageId,
    category_id: PERSON_CATEGORY.id,
    bbox: [center.x - width / 2, center.y - height / 2, width, height].map(roundToHundredths),
    area: roundToHundredths(width * height),
    iscrowd: 0,
    num_keypoints: body.joints.length,
    keypoints: body.joints.flatMap(({ x, y }) => [roundToHundredths(x), roundToHundredths(y), COCO_VISIBLE_FLAG]),
  };
}

async function writeSplit(directory: string, splitName: string, imageCount: number, seed: number): Promise<void> {
  /** Renders and writes one image, and returns its annotation. */
  async function writeSample(imageId: number): Promise<object> {
    const random = new Random(seed, "synthetic pose", splitName, imageId);
    const body = fitBodyToImage(sampleAthlete(random), random);
    const renderScene = createSceneRenderer(IMAGE_SIZE, random);
    const image = await renderSvg(IMAGE_SIZE, renderScene(body));
    await writeImage(join(directory, "images", splitName, getFileName(imageId)), image);
    return createAnnotation(body, imageId);
  }

  const imageIds = range(imageCount).map((index) => index + 1);
  const content = {
    info: { description: "Synthetic figures drawn by lissom" },
    images: imageIds.map((id) => ({ id, file_name: getFileName(id), ...IMAGE_SIZE })),
    annotations: await pMap(imageIds, writeSample, { concurrency: WRITE_CONCURRENCY }),
    categories: [PERSON_CATEGORY],
  };
  await writeAtomically(join(directory, "annotations", `person_keypoints_${splitName}.json`), [
    JSON.stringify(content),
  ]);
}

/**
 * Writes a COCO keypoint dataset of rendered bodies with LSP's joints, one in each image. The second argument gives
 * the image count of each split, and an empty split is omitted.
 */
export async function writeSyntheticPoseDataset(
  directory: string,
  { train, validation, test }: { train: number; validation: number; test: number },
  seed = 0,
): Promise<void> {
  for (const [splitName, imageCount] of Object.entries({ train, val: validation, test })) {
    if (imageCount > 0) await writeSplit(directory, splitName, imageCount, seed);
  }
}
