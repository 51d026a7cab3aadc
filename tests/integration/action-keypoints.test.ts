import { cpSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { loadModel } from "lissom/runtime";
import { expect, test } from "vitest";
import { distill, evaluate, exportModel, predict, resume, train } from "../../dist/api/index.js";
import { range } from "../../src/core/math.js";
import { toOnnx } from "../../src/onnx/export/writer.js";
import { buildTestModel } from "../onnx/models.js";
import { matchApproximately } from "../support/exported-models.js";
import { writeArmModel } from "../support/onnx-networks.js";
import { readModelCard } from "../support/runs.js";
import { createArmScene, createBlankImage } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { encodeClip } from "../support/video.js";
import "../support/warm-engine.js";

const createMovingFrames = (startX, speed) => range(6).map((time) => createArmScene([startX + speed * time]));
const data = createTempDirectory();
for (const [label, speed] of Object.entries({ approach: 8, retreat: -8 })) {
  for (const [index, split] of ["train", "train", "val"].entries()) {
    const clip = encodeClip(createMovingFrames(140 + 20 * index, speed), { rate: 8 });
    cpSync(clip, join(data, split, label, `${label}${index}.mp4`));
  }
}
const validationClip = join(data, "val/retreat/retreat2.mp4");
const poseModel = writeArmModel();
const createOptions = (overrides) => ({ data, batch: 4, device: "cpu", out: createTempDirectory(), ...overrides });
const teacher = await train(
  "action",
  createOptions({ poseModel, model: "tcn-w16", frameRate: 8, frames: 6, steps: 60 }),
);

test("a keypoint model learns from videos, and finds its pose model for eval and resume", async () => {
  expect(teacher.metrics.top1).toBe(100);
  expect((await readModelCard(teacher.model)).input.poseModel).toEqual({ source: poseModel, fingerprint: "abc" });
  expect((await evaluate(teacher.model, { data })).metrics).toEqual(teacher.metrics);
  expect((await resume(teacher.out)).metrics).toEqual(teacher.metrics);
});

test("an export gives the same results in predict and in the runtime, and refuses another skeleton", async () => {
  const out = join(createTempDirectory(), "action.onnx");
  await exportModel(teacher.model, { out });
  await expect(predict(out, validationClip)).rejects.toThrow(`pose model ${basename(poseModel)}, which is missing`);
  cpSync(poseModel, join(dirname(out), basename(poseModel)));
  const { input, ...activity } = (await predict(out, validationClip)).results[0];
  expect(activity.classes[0].name).toBe("retreat");

  const model = await loadModel(out, { poseModel: await loadModel(poseModel) });
  expect(await model.classify(validationClip)).toEqual(matchApproximately(activity));
  expect((await model.classify(validationClip, { threshold: 1 })).unknown).toBe(true);
  const liveFrames = [...createMovingFrames(150, 8), ...Array(6).fill(createBlankImage(320, 192))];
  const windows = await Array.fromAsync(
    model.classifyWindows(liveFrames.values().map((image, index) => ({ image, seconds: index / 8 }))),
  );
  expect(windows.map(({ name, unknown }) => (unknown ? "unknown" : name))).toEqual(["approach", "unknown"]);

  await expect(loadModel(out)).rejects.toThrow(/option poseModel/);
  const otherPoseModel = await loadModel(toOnnx(buildTestModel("pose", "hourglass-1x16")));
  await expect(loadModel(out, { poseModel: otherPoseModel })).rejects.toThrow(/lacks left_shoulder/);
});

test("a keypoint teacher teaches an RGB student on labelled and unlabelled clips, and the two are fused", async () => {
  const unlabelled = encodeClip(createMovingFrames(120, 4), { rate: 8 });
  const studentOptions = { model: "edgenet-w4", size: 24, frames: 4, stride: 4, steps: 3, loss: { warmupEpochs: 0.5 } };
  const student = await distill("action", createOptions({ ...studentOptions, teacher: teacher.model, unlabelled }));
  expect((await readModelCard(student.model)).input.stream).toBe("rgb");
  expect((await evaluate(student.model, { data, fuse: teacher.model })).metrics.top1).toBe(100);
});

test("train refuses a pose model that an RGB stream would not use", async () => {
  await expect(train("action", createOptions({ poseModel, stream: "rgb" }))).rejects.toThrow(
    "--pose-model has no effect with --stream rgb",
  );
});
