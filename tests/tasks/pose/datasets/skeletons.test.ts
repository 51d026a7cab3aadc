import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test, vi } from "vitest";
import { makeSkeleton } from "../../../../src/runtime/pose/skeleton.js";
import { logFlipSupport, resolveSkeletonOverride } from "../../../../src/tasks/pose/datasets/skeletons.js";
import { applyPoseDefaults, createPoseCard } from "../../../../src/tasks/pose/defaults.js";
import { openPoseDatasets } from "../../../../src/tasks/pose/splits.js";
import { resolveRecipe } from "../../../../src/tasks/recipe-resolution.js";
import { migrateSavedRecipe } from "../../../../src/train/migrations.js";
import { createTempDirectory } from "../../../support/temp-directory.js";

const WRIST_NAMES = ["nose", "left_wrist", "right_wrist"];
const PLACEHOLDER_NAMES = ["new-point-0", "new-point-1", "new-point-2"];
const CONTEXT = { teachers: [], device: "cpu", notify: () => {} };

function writeJsonFile(name, content) {
  const directory = createTempDirectory();
  mkdirSync(join(directory, "images"));
  writeFileSync(join(directory, name), JSON.stringify(content));
  return join(directory, name);
}

const writeYoloConfig = (names, flipIndices) =>
  writeJsonFile("data.yaml", {
    train: "images",
    kpt_shape: [3, 3],
    kpt_names: names && { 0: names },
    flip_idx: flipIndices,
  });

/** Returns the skeleton in the card of a run with `options`, whose recipe is first passed to `migrateRecipe`. */
async function resolveRunSkeleton(options, migrateRecipe = (recipe) => recipe) {
  const recipe = migrateRecipe(await resolveRecipe("pose", undefined, { model: "hourglass-1x16", ...options }));
  const [{ skeleton }] = await openPoseDatasets(recipe.data, await resolveSkeletonOverride(recipe));
  return createPoseCard(await applyPoseDefaults(recipe, 1, CONTEXT), skeleton, CONTEXT).skeleton;
}

describe("a flip_idx that swaps nothing", () => {
  test.each([
    [undefined, undefined, null],
    [undefined, WRIST_NAMES, [0, 2, 1]],
    [WRIST_NAMES, WRIST_NAMES, [0, 2, 1]],
  ])("is ignored, with the names %j and --skeleton %j", async (names, skeleton, expected) => {
    expect((await resolveRunSkeleton({ data: writeYoloConfig(names, [0, 1, 2]), skeleton })).mirror).toEqual(expected);
  });

  test("is an error beside the file's own left and right names", async () => {
    await expect(resolveRunSkeleton({ data: writeYoloConfig(WRIST_NAMES, [0, 1, 2]) })).rejects.toThrow(
      /data.yaml: the flip list .* left_wrist, right_wrist. Correct or remove it/,
    );
  });

  test("is used if --skeleton has it", async () => {
    const skeleton = writeJsonFile("skeleton.json", { joints: ["a", "b", "c"], mirror: [0, 1, 2] });
    expect((await resolveRunSkeleton({ data: writeYoloConfig(), skeleton })).mirror).toEqual([0, 1, 2]);
  });
});

describe("--skeleton", () => {
  test.each([[PLACEHOLDER_NAMES], [["nariz", "mano_izq", "mano_der"]]])("renames %j", async (names) => {
    const skeleton = await resolveRunSkeleton({ data: writeYoloConfig(names), skeleton: WRIST_NAMES });
    expect(skeleton).toMatchObject({ joints: WRIST_NAMES, mirror: [0, 2, 1] });
  });

  test("sets the flip indices of named joints", async () => {
    const joints = ["face-0", "face-1", "ball"];
    const skeleton = writeJsonFile("skeleton.json", { joints, mirror: [1, 0, 2] });
    expect((await resolveRunSkeleton({ data: writeYoloConfig(joints), skeleton })).mirror).toEqual([1, 0, 2]);
  });

  test("keeps the named joints of one of several datasets", async () => {
    const data = [writeYoloConfig(["a", "b", "c"]), writeYoloConfig(PLACEHOLDER_NAMES)];
    expect((await resolveRunSkeleton({ data, skeleton: WRIST_NAMES })).joints).toEqual(["a", "b", "c"]);
  });

  test.each([[WRIST_NAMES.toReversed()], ["coco"]])("is refused if %j does not fit named joints", async (skeleton) => {
    await expect(resolveRunSkeleton({ data: writeYoloConfig(WRIST_NAMES), skeleton })).rejects.toThrow(
      /--skeleton does not apply to .*data.yaml, whose 3 joints are nose, left_wrist, right_wrist/,
    );
  });

  test("is refused if it contradicts the file's flip_idx", async () => {
    const options = { data: writeYoloConfig(undefined, [1, 0, 2]), skeleton: WRIST_NAMES };
    await expect(resolveRunSkeleton(options)).rejects.toThrow(/must swap left with right/);
  });

  test("defaults to the model's skeleton for placeholder names only", async () => {
    const data = [writeYoloConfig(PLACEHOLDER_NAMES), writeYoloConfig(["a", "b", "c"])];
    const override = await resolveSkeletonOverride({ data }, makeSkeleton({ joints: WRIST_NAMES }, "model"));
    const datasets = await openPoseDatasets(data, override);
    expect(datasets.map(({ skeleton }) => skeleton.joints)).toEqual([WRIST_NAMES, ["a", "b", "c"]]);
  });
});

test.each([
  [undefined, [0, 1, 2], undefined, [0, 1, 2]],
  [["left_ear", "right_ear", "paw"], undefined, undefined, [1, 0, 2]],
  [undefined, undefined, ["left_ear", "right_ear", "paw"], [1, 0, 2]],
  [["LF_paw", "RF_paw", "nose"], undefined, undefined, null],
  [PLACEHOLDER_NAMES, undefined, WRIST_NAMES, null],
])(
  "a run saved without legacyConventions keeps its flip indices (%#)",
  async (names, flipIndices, skeleton, mirror) => {
    const options = { data: writeYoloConfig(names, flipIndices), skeleton };
    expect((await resolveRunSkeleton(options, migrateSavedRecipe)).mirror).toEqual(mirror);
    expect((await resolveRunSkeleton(options)).mirror).not.toEqual(mirror);
  },
);

test("logFlipSupport names the joints that disable flips", () => {
  const notify = vi.fn();
  logFlipSupport(makeSkeleton({ joints: [...WRIST_NAMES, "face-0", "face-1"] }, "file"), notify);
  expect(notify.mock.calls[0][0].text).toMatch(/disabled: the opposite joint of face-0, face-1 is unknown.*"mirror"/);
});
