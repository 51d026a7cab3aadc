import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { computeDistance } from "../../../src/core/geometry.js";
import { mean, range } from "../../../src/core/math.js";
import { projectBody } from "../../../src/data/synthetic/body-model.js";
import { readImage } from "../../../src/media/images.js";
import { SKELETONS } from "../../../src/runtime/pose/skeleton.js";
import { writeSyntheticPoseDataset } from "../../../src/tasks/pose/demo/synthetic.js";
import { getPixelColor } from "../../support/images.js";
import { createTempDirectory } from "../../support/temp-directory.js";

const { joints: JOINT_NAMES, mirror, limbs } = SKELETONS.lsp;
const indexByJointName = (joints) => Object.fromEntries(JOINT_NAMES.map((name, joint) => [name, joints[joint]]));

describe("projectBody", () => {
  const proportions = {
    ...{ head: 3, trunk: 5, shoulderWidth: 4, hipWidth: 2, upperArm: 3, forearm: 2.5, thigh: 4.5, shin: 4, foot: 2 },
    ...{ trunkRadius: 1, armRadius: 0.5, legRadius: 0.8 },
  };
  const straight = { swing: 0, spread: 0, twist: 0, bend: 0 };
  const bent = { swing: 30, spread: 50, twist: 20, bend: 70 };
  const straightLimbs = { left: straight, right: straight };
  const upright = { lean: 0, tilt: 0, twist: 0, arms: straightLimbs, legs: straightLimbs };
  const front = { azimuth: 0, elevation: 0 };

  test("puts the body's left on the image's right, with the specified segment lengths", () => {
    expect(indexByJointName(projectBody(proportions, upright, front).joints)).toMatchObject({
      right_ankle: { x: -1, y: 8.5 },
      left_knee: { x: 1, y: 4.5 },
      right_wrist: { x: -2, y: 0.5 },
      left_shoulder: { x: 2, y: -5 },
    });
  });

  test("bends elbows forwards and knees backwards", () => {
    const flexed = { ...straightLimbs, left: { ...straight, bend: 90 } };
    const profile = projectBody(proportions, { ...upright, arms: flexed, legs: flexed }, { ...front, azimuth: 90 });
    expect(indexByJointName(profile.joints).left_wrist.x).toBeCloseTo(proportions.forearm);
    expect(indexByJointName(profile.joints).left_ankle.x).toBeCloseTo(-proportions.shin);
  });

  test("reflects the joints when the posture's left and right are swapped", () => {
    const projectJoints = (sign, limbPair) => {
      const posture = { lean: 10, tilt: 5 * sign, twist: 15 * sign, arms: limbPair, legs: limbPair };
      return projectBody(proportions, posture, { azimuth: 40 * sign, elevation: 10 }).joints;
    };
    const original = projectJoints(1, { ...straightLimbs, left: bent });
    const reflected = projectJoints(-1, { ...straightLimbs, right: bent });
    for (const [joint, { x, y }] of original.entries())
      expect(computeDistance({ x: -x, y }, reflected[mirror[joint]])).toBeCloseTo(0);
  });

  test("draws the face over the hair only in a front view", () => {
    const areEyesVisible = (azimuth) => {
      const materials = projectBody(proportions, upright, { ...front, azimuth }).capsules.map(
        ({ material }) => material,
      );
      return materials.indexOf("eye") > materials.indexOf("hair");
    };
    expect([areEyesVisible(0), areEyesVisible(180)]).toEqual([true, false]);
  });
});

describe("writeSyntheticPoseDataset", () => {
  const directory = createTempDirectory();
  const readAnnotations = (split) =>
    JSON.parse(readFileSync(join(directory, `annotations/person_keypoints_${split}.json`), "utf8"));
  const getJoints = ({ keypoints }) => range(14).map((j) => ({ x: keypoints[3 * j], y: keypoints[3 * j + 1] }));
  beforeAll(() => writeSyntheticPoseDataset(directory, { train: 70, validation: 2, test: 0 }, 1));

  test("writes COCO's directory structure, and omits empty splits", () => {
    expect(readdirSync(join(directory, "annotations"))).toEqual([
      "person_keypoints_train.json",
      "person_keypoints_val.json",
    ]);
    expect(readdirSync(join(directory, "images"))).toEqual(["train", "val"]);
    const { info, images, annotations, categories } = readAnnotations("val");
    expect(info.description).toMatch(/synthetic/i);
    expect(images.map(({ file_name }) => file_name)).toEqual(readdirSync(join(directory, "images/val")));
    expect(annotations[1]).toMatchObject({ image_id: images[1].id, category_id: categories[0].id, num_keypoints: 14 });
    expect(categories[0].keypoints).toEqual(JOINT_NAMES);
    expect(categories[0].skeleton).toEqual(limbs.map(([from, to]) => [from + 1, to + 1]));
  });

  test("draws bodies that are fully inside the image and face the camera", () => {
    const { annotations } = readAnnotations("train");
    for (const annotation of annotations) {
      const [left, top, width, height] = annotation.bbox;
      expect(Math.min(left, top, 127 - left - width, 127 - top - height)).toBeGreaterThan(0);
      const { left_shoulder, right_shoulder, left_hip, right_hip } = indexByJointName(getJoints(annotation));
      expect(Math.min(left_shoulder.x - right_shoulder.x, left_hip.x - right_hip.x)).toBeGreaterThan(0);
    }
    expect(mean(annotations.map(({ bbox }) => bbox[3] / 128))).toBeCloseTo(0.75, 1);
  });

  test("labels the knees on the trousers, which are darker than the background", async () => {
    const { images, annotations } = readAnnotations("train");
    const contrasts = images.map(async ({ file_name }, index) => {
      const image = await readImage(join(directory, "images/train", file_name));
      const { left_knee, right_knee } = indexByJointName(getJoints(annotations[index]));
      const getBrightness = ({ x, y }) => mean(getPixelColor(image, Math.round(x), Math.round(y)));
      return getBrightness({ x: 0, y: 0 }) - Math.max(getBrightness(left_knee), getBrightness(right_knee));
    });
    // In a few images, a hand or a shoe occludes a knee.
    expect((await Promise.all(contrasts)).filter((contrast) => contrast > 60).length).toBeGreaterThan(63);
  });

  test("renders each image as a function of only its seed, split and index", async () => {
    const sameSeedDirectory = createTempDirectory();
    const otherSeedDirectory = createTempDirectory();
    await writeSyntheticPoseDataset(sameSeedDirectory, { train: 0, validation: 1, test: 0 }, 1);
    await writeSyntheticPoseDataset(otherSeedDirectory, { train: 0, validation: 1, test: 0 }, 2);
    const readFirstImage = (root, split) => readFileSync(join(root, "images", split, "1.jpg"));
    expect(readFirstImage(sameSeedDirectory, "val")).toEqual(readFirstImage(directory, "val"));
    expect(readFirstImage(otherSeedDirectory, "val")).not.toEqual(readFirstImage(directory, "val"));
    expect(readFirstImage(directory, "train")).not.toEqual(readFirstImage(directory, "val"));
  });
});
