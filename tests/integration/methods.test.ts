import { existsSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { distill, evaluate, resume, train } from "../../dist/api/index.js";
import { readSafetensors } from "../../src/formats/safetensors.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { rerunDistillationUntilFile } from "../support/cli.js";
import { computeWeightDigest, readModelCard } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const data = createTempDirectory();
const TINY_RECIPE = { data, model: "top-i3d-w4", size: 32, frames: 8, stride: 1, batch: 4, steps: 2, device: "cpu" };
const createOptions = (overrides) => ({ ...TINY_RECIPE, out: createTempDirectory(), ...overrides });
let teacher;
let simkdRun;

beforeAll(async () => {
  await writeSyntheticActionDataset(data, { train: 12, validation: 0, test: 6 }, { size: 40, frames: 8 });
  teacher = (await train("action", createOptions({ model: "i3d-w8", holdOut: 0 }))).model;
  const optimizer = { name: "adamw", weightDecay: 0.1 };
  simkdRun = await distill(
    "action",
    createOptions({ teacher, method: "simkd", optimizer, holdOut: 0, steps: 12, validateEvery: 4 }),
  );
});

test("a SimKD model has a projector and the teacher's classifier, and eval reproduces the metrics of its run", async () => {
  const [{ tensors: studentWeights }, { tensors: teacherWeights }] = await Promise.all(
    [simkdRun.model, teacher].map(readSafetensors),
  );
  for (const key of ["logits.conv3d.weight", "logits.conv3d.bias"])
    expect(studentWeights[key]).toEqual(teacherWeights[key]);
  expect(studentWeights["projector0.conv3.weight"].shape).toEqual([128, 64, 1, 1, 1]);
  expect((await evaluate(simkdRun.model, { data })).metrics).toEqual(simkdRun.metrics);
});

test("a killed SimKD run resumes to the weights of an uninterrupted one", async () => {
  const out = await rerunDistillationUntilFile("checkpoint.safetensors", "action", simkdRun);
  expect(existsSync(join(out, "model.safetensors"))).toBe(false);
  expect(await computeWeightDigest((await resume(out)).model)).toBe(await computeWeightDigest(simkdRun.model));
});

test("--init accepts a SimKD model, and keeps its weights and input", async () => {
  const { model } = await train("action", createOptions({ model: undefined, init: simkdRun.model, steps: 0 }));
  expect(await computeWeightDigest(model)).toBe(await computeWeightDigest(simkdRun.model));
  expect((await readModelCard(model)).input).toEqual((await readModelCard(simkdRun.model)).input);
});
