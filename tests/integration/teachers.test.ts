import { readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { distill, importModel } from "../../dist/api/index.js";
import { mapValues } from "../../src/core/collections.js";
import { stackArrays, unstackArray } from "../../src/core/ndarray.js";
import { writeSafetensors } from "../../src/formats/safetensors.js";
import { listWeights } from "../../src/graph/graph.js";
import { writeModel } from "../../src/models/model-file.js";
import { toOnnx } from "../../src/onnx/export/writer.js";
import { makeSkeleton, SKELETONS } from "../../src/runtime/pose/skeleton.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { buildActionModel } from "../../src/tasks/action/models/registry.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { openTeacher } from "../../src/tasks/model-loading.js";
import { describePublishedPoseCheckpoint } from "../../src/tasks/pose/import/checkpoint.js";
import { buildPoseModel } from "../../src/tasks/pose/models/registry.js";
import { buildTestModel, createTestActionCard, createTestModel, createTestPoseCard } from "../onnx/models.js";
import { createTempOnnxPath, writeThirdPartyOnnx } from "../onnx/third-party-models.js";
import { readLog } from "../support/cli.js";
import { computeWeightDigest, createSyntheticPoseDirectory, TINY_POSE_RECIPE } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

async function saveModel(model, format) {
  const path = format === "onnx" ? createTempOnnxPath() : join(createTempDirectory(), "model.safetensors");
  await (format === "onnx" ? writeFileSync(path, toOnnx(model)) : writeModel(path, model));
  return path;
}

/** Reverses the first axis of the weights whose keys match `headPattern`, and applies `cardOverrides`. */
function reverseOutputOrder(model, headPattern, cardOverrides) {
  const reverseHead = (array, key) => (headPattern.test(key) ? stackArrays(unstackArray(array).reverse()) : array);
  return { ...model, card: { ...model.card, ...cardOverrides }, weights: mapValues(model.weights, reverseHead) };
}

const poseDirectory = await createSyntheticPoseDirectory({ train: 8, validation: 2, test: 2 });
const poseCard = { ...createTestPoseCard("hourglass-1x16"), skeleton: SKELETONS.coco };
const poseTeacher = createTestModel(poseCard, buildPoseModel(poseCard.architecture, 17, poseCard.input));

test.each(["safetensors", "onnx"])(
  "distilling LSP's joints from a COCO teacher in %s is independent of the teacher's joint order",
  async (format) => {
    const skeleton = makeSkeleton({ joints: SKELETONS.coco.joints.toReversed() }, "test");
    const runs = [];
    for (const model of [poseTeacher, reverseOutputOrder(poseTeacher, /^score\./, { skeleton })]) {
      runs.push(
        await distill("pose", {
          ...TINY_POSE_RECIPE,
          steps: 2,
          data: poseDirectory,
          out: createTempDirectory(),
          teacher: await saveModel(model, format),
        }),
      );
    }
    expect(await computeWeightDigest(runs[1].model)).toBe(await computeWeightDigest(runs[0].model));
    const log = readLog(runs[0].out);
    expect(log.some(({ text }) => text?.includes("has no neck, head_top"))).toBe(true);
    expect(log.find(({ terms }) => terms).terms.teacher).toBeGreaterThan(0);
  },
);

const actionDirectory = createTempDirectory();
await writeSyntheticActionDataset(actionDirectory, { train: 12, validation: 0, test: 6 }, { size: 32, frames: 6 });
const classes = readdirSync(join(actionDirectory, "train"));
const actionCard = { ...createTestActionCard("i3d-w8", { height: 32, width: 32 }), classes };
const actionTeacher = createTestModel(
  actionCard,
  buildActionModel(actionCard.architecture, classes.length, actionCard.input),
);
const ACTION_RECIPE = {
  data: actionDirectory,
  model: "top-i3d-w4",
  size: 24,
  frames: 4,
  stride: 1,
  batch: 4,
  steps: 2,
  holdOut: 0,
  device: "cpu",
};

test.each([
  ["safetensors", "lgkd"],
  ["onnx", "kd"],
])(
  "distilling from an action teacher in %s with %s is independent of the teacher's class order",
  async (format, method) => {
    const digests = [];
    for (const model of [
      actionTeacher,
      reverseOutputOrder(actionTeacher, /^logits\./, { classes: classes.toReversed() }),
    ]) {
      const run = await distill("action", {
        ...ACTION_RECIPE,
        method,
        out: createTempDirectory(),
        teacher: await saveModel(model, format),
      });
      digests.push(await computeWeightDigest(run.model));
    }
    expect(digests[1]).toBe(digests[0]);
  },
);

test.each([
  ["lgkd", /model.onnx outputs only logits.*Use --method kd/],
  ["fitnets", /requires the output "features", which .*model.onnx does not have.*such as kd/],
])("%s rejects a teacher that outputs only logits before it writes any file", async (method, message) => {
  const out = createTempDirectory();
  await expect(
    distill("action", { ...ACTION_RECIPE, method, out, teacher: await saveModel(actionTeacher, "onnx") }),
  ).rejects.toThrow(message);
  expect(readdirSync(out)).toEqual([]);
});

test("an imported ONNX gait teacher without logits teaches with both GaitKD losses", async () => {
  const data = createTempDirectory();
  await writeSyntheticGaitDataset(data, { subjectCount: 10, views: [90], sequencesPerView: 2, frameCount: 4 });
  const file = writeThirdPartyOnnx([1, "t", 64, 44], (onnx, x) => ({
    rows: onnx.op("ReduceMean", [x], { axes: [1, 3], keepdims: 0 }),
  }));
  const { model: teacher } = await importModel("gait", file, { out: createTempOnnxPath() });
  const recipe = {
    data,
    teacher,
    model: "gaitbase-w2",
    batch: 4,
    walksEach: 2,
    frames: 2,
    steps: 2,
    holdOut: 0,
    device: "cpu",
  };
  const { out } = await distill("gait", { ...recipe, out: createTempDirectory() });
  const { terms } = readLog(out).find((entry) => entry.terms);
  expect(Math.min(terms.decision, terms.boundary)).toBeGreaterThan(0);
});

test("openTeacher accepts weights without a card only if their input format is unambiguous", async () => {
  const openWeights = async (task, { weights }) => {
    const path = join(createTempDirectory(), "weights_256x256.pth");
    await writeSafetensors(path, { tensors: weights, metadata: {} });
    return openTeacher(task, path, () => {});
  };
  expect((await openWeights("gait", buildTestModel("gait", "gaitbase-w8"))).card).toMatchObject({
    architecture: "gaitbase-w8",
    classes: 5,
  });
  await expect(openWeights("pose", poseTeacher)).rejects.toThrow(/Run `lissom import`/);
  await expect(openWeights("action", actionTeacher)).rejects.toThrow(/Run `lissom import`/);
});

test.each([
  ["pose_hrnet_w32_384x288.pth", { input: { height: 384, width: 288 }, skeleton: SKELETONS.coco, udp: undefined }],
  ["hrnet_w32_coco_256x192-c78dce93_20200708.pth", { input: { height: 256, width: 192 } }],
  ["td-hm_hrnet-w32_udp-8xb64-210e_coco-256x192-73ede547_20220914.pth", { udp: true }],
  ["hrnet_w32_posetrack18_256x192-1ee951c4_20201028.pth", undefined],
  ["model_best.pth", undefined],
])("describePublishedPose infers the card of %s from its file name, or returns undefined", async (name, expected) => {
  const shapes = listWeights(buildPoseModel("hrnet-w32", 17, poseCard.input)).map(({ key, shape }) => [key, { shape }]);
  const described = await describePublishedPoseCheckpoint({ weights: Object.fromEntries(shapes), otherKeys: [] }, name);
  expect({ card: described?.card }).toMatchObject({ card: expected });
});
