import { dirname, join } from "node:path";
import { UserError } from "../../../core/errors.js";
import { type Box, boundingBox, type Size } from "../../../core/geometry.js";
import { range } from "../../../core/math.js";
import { formatShape, type NdArray } from "../../../core/ndarray.js";
import { getMatArray, readMat } from "../../../formats/mat.js";
import { createFullImageRoi } from "../../../runtime/pose/estimator.js";
import { SKELETONS } from "../../../runtime/pose/skeleton.js";
import { getLabelledJoints, type Joints, type PoseSource, type PoseSplit, type SplitSource } from "./dataset.js";
import { getOrientedSize, readValidHeaders } from "./files.js";
import { poseSplit } from "./protocols.js";

/** The differences between the original LSP dataset and LSP-extended. */
interface LspVariant {
  readonly layout: string;
  /** The number of digits in an image's file name. */
  readonly digitCount: number;
  /** Returns the index of a joint's x (`field` 0), y (1) or flag (2) among one person's values. */
  getValueIndex(jointIndex: number, field: number): number;
  isLabelled(flag: number): boolean;
  computeBox(joints: Joints, imageSize: Size): Box;
}

const JOINT_COUNT = SKELETONS.lsp.joints.length;

/** The original dataset has this many people: the first half is the training split, and the second the test split. */
const OFFICIAL_PERSON_COUNT = 2000;

/** Returns a padded square around the labelled joints, or the full image if they span no distance. */
function computeSquareBox(joints: Joints, imageSize: Size): Box {
  const { center, width, height } = boundingBox(getLabelledJoints(joints));
  const size = (4 / 3) * Math.max(width, height);
  return size > 0 ? { center, width: size, height: size } : createFullImageRoi(imageSize).crop;
}

const ORIGINAL: LspVariant = {
  layout: "LSP",
  digitCount: 4,
  getValueIndex: (jointIndex, field) => field * JOINT_COUNT + jointIndex,
  // The flag marks occluded joints, which are labelled and scored like visible ones.
  isLabelled: () => true,
  computeBox: (_, imageSize) => createFullImageRoi(imageSize).crop,
};

const EXTENDED: LspVariant = {
  layout: "LSP-extended",
  digitCount: 5,
  getValueIndex: (jointIndex, field) => jointIndex * 3 + field,
  isLabelled: (flag) => flag > 0,
  computeBox: computeSquareBox,
};

function detectVariant({ shape }: NdArray, file: string): LspVariant {
  if (shape.length <= 3 && shape[0] === 3 && shape[1] === JOINT_COUNT) return ORIGINAL;
  if (shape.length <= 3 && shape[0] === JOINT_COUNT && shape[1] === 3) return EXTENDED;
  throw new UserError(
    `${file}: "joints" has shape ${formatShape(shape)}. Save it as [3, 14, N] (LSP) or [14, 3, N] (LSP-extended).`,
  );
}

/** Loads the `joints.mat` of LSP or LSP-extended. The shape of its `joints` array determines the variant. */
export async function loadLspSource(file: string): Promise<PoseSource> {
  const array = getMatArray(await readMat(file), "joints", file);
  const variant = detectVariant(array, file);
  const personCount = array.shape[2] ?? 1;
  if (personCount === 0) throw new UserError(`${file}: "joints" is empty. Save it with at least one person's labels.`);

  const getImagePath = (personIndex: number): string =>
    join(dirname(file), "images", `im${String(personIndex + 1).padStart(variant.digitCount, "0")}.jpg`);
  const getJoints = (personIndex: number): Joints =>
    range(JOINT_COUNT).map((jointIndex) => {
      const [x, y, flag] = range(3).map(
        (field) => array.data[variant.getValueIndex(jointIndex, field) * personCount + personIndex],
      );
      return variant.isLabelled(flag) && Number.isFinite(x + y) ? { x, y } : null;
    });

  async function readSplit(personIndices: number[]): Promise<PoseSplit> {
    const headers = await readValidHeaders(personIndices.map(getImagePath));
    const people = personIndices.map((personIndex) => {
      const image = getImagePath(personIndex);
      const joints = getJoints(personIndex);
      return { image, joints, box: variant.computeBox(joints, getOrientedSize(headers.get(image))) };
    });
    return poseSplit(people, SKELETONS.lsp);
  }

  const createSplitSource = (personIndices: number[]): SplitSource => ({
    read: () => readSplit(personIndices),
    readGroundTruth: async () => ({ targets: personIndices.map((index) => ({ joints: getJoints(index) })), origin: 0 }),
  });
  const allIndices = range(personCount);
  const testStart = OFFICIAL_PERSON_COUNT / 2;
  const splits =
    variant === ORIGINAL && personCount === OFFICIAL_PERSON_COUNT
      ? {
          train: createSplitSource(allIndices.slice(0, testStart)),
          test: createSplitSource(allIndices.slice(testStart)),
        }
      : { train: createSplitSource(allIndices) };
  return { layout: variant.layout, skeleton: SKELETONS.lsp, splits };
}
