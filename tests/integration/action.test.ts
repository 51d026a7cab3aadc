import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { bench, distill, evaluate, importModel, predict, resume, score, train } from "../../dist/api/index.js";
import { range } from "../../src/core/math.js";
import { readSafetensors, writeSafetensors } from "../../src/formats/safetensors.js";
import { fromPixels } from "../../src/media/canvas.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { readLog, rerunDistillationUntilFile, runCli, runCliJson } from "../support/cli.js";
import { computeWeightDigest, readModelCard } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { createRgbFrame, encodeClip } from "../support/video.js";
import "../support/warm-engine.js";

const data = createTempDirectory();
await writeSyntheticActionDataset(data, { train: 12, validation: 0, test: 6 }, { size: 32, frames: 6 });
const TINY_RECIPE = {
  model: "top-i3d-w4",
  size: 24,
  frames: 4,
  stride: 1,
  batch: 4,
  steps: 4,
  holdOut: 0,
  device: "cpu",
};
const createOptions = (overrides) => ({ data, ...TINY_RECIPE, out: createTempDirectory(), ...overrides });
const teacher = await train("action", createOptions({ model: "i3d-w8", size: 32, frames: 2, stride: 2 }));

/** Returns frames of stripes that move horizontally by `speed` pixels per frame. No single frame shows the direction. */
const createStripeFrames = (speed, phase, frameCount = 6) =>
  range(frameCount).map((time) =>
    createRgbFrame(32, 24, (x, y) =>
      Array(3).fill(128 + 60 * Math.sin((x - speed * time + phase) / 2) + 40 * Math.sin(y / 2)),
    ),
  );

const videos = createTempDirectory();
for (const [label, speed] of Object.entries({ left: -2, right: 2 })) {
  mkdirSync(join(videos, label));
  for (const index of range(4))
    cpSync(encodeClip(createStripeFrames(speed, 3 * index)), join(videos, label, `p${index}.mp4`));
}
const createMotionOptions = (overrides) =>
  createOptions({ data: videos, holdOut: 0.25, augment: { mirrorChance: 0 }, ...overrides });

describe("action training", () => {
  test("reports the metrics of evaluate, records the input in the card, and score reads predict's format", async () => {
    const { metrics, samples, split } = await evaluate(teacher.model, { data, device: "cpu" });
    expect([metrics, samples, split]).toEqual([teacher.metrics, 6, "test"]);
    expect((await readModelCard(teacher.model)).input).toMatchObject({
      width: 32,
      shortSide: 37,
      frames: 2,
      stream: "rgb",
    });

    const predictions = join(createTempDirectory(), "predictions.json");
    const { results } = await predict(teacher.model, join(data, "test"), { device: "cpu" });
    const oracle = results.map(({ input }, index) => ({
      input,
      classes: [{ name: index < 3 ? input.split("/").at(-2) : "x", score: 1 }],
    }));
    writeFileSync(predictions, JSON.stringify({ results: oracle }));
    expect((await score("action", { data, predictions })).metrics).toEqual({ top1: 50, top5: 50 });
    writeFileSync(predictions, JSON.stringify({ results: results.slice(1) }));
    await expect(score("action", { data, predictions })).rejects.toThrow(`one result each for ${results[0].input}`);
  });

  test("LGKD enables the class-wise loss after one epoch, and resume restores the prototypes", async () => {
    const settings = createOptions({ teacher: teacher.model, steps: 16, validateEvery: 2 });
    const uninterruptedRun = await distill("action", settings);
    const losses = readLog(uninterruptedRun.out).flatMap((entry) => entry.terms ?? []);
    expect(losses[0]).toEqual({ label: expect.any(Number), sample: expect.any(Number), class: 0 });
    expect(Math.max(...losses.map((stepLosses) => stepLosses.class))).toBeGreaterThan(0);

    const out = await rerunDistillationUntilFile("checkpoint.safetensors", "action", uninterruptedRun);
    expect(existsSync(join(out, "model.safetensors"))).toBe(false);
    expect(await computeWeightDigest((await resume(out)).model)).toBe(
      await computeWeightDigest(uninterruptedRun.model),
    );
  });

  test("holds out whole subjects, except when resuming a recipe without groupNamesakes", async () => {
    const repeatedTakes = createTempDirectory();
    for (const label of ["left", "right"]) {
      for (const name of range(4).flatMap((person) => [`p${person}.mp4`, `p${person} 2.mp4`]))
        cpSync(join(videos, label, `p${name[1]}.mp4`), join(repeatedTakes, label, name));
    }
    const notes = [];
    const onEvent = ({ text }) => text?.includes("one is scored") && notes.push(text);
    await train("action", createMotionOptions({ data: repeatedTakes, onEvent }));
    expect(notes).toEqual([]);

    const ungroupedRun = await train(
      "action",
      createMotionOptions({ data: repeatedTakes, groupNamesakes: false, splitVersion: 1 }),
    );
    const recipe = join(ungroupedRun.out, "recipe.yaml");
    writeFileSync(recipe, readFileSync(recipe, "utf8").replace(/^(groupNamesakes|splitVersion): .*\n/gm, ""));
    rmSync(ungroupedRun.model);
    expect((await resume(ungroupedRun.out, { onEvent })).metrics).toEqual(ungroupedRun.metrics);
    expect(notes).toHaveLength(1);
  });

  test("reports every unreadable clip, or skips them with skipUnreadable", async () => {
    const corruptData = createTempDirectory();
    cpSync(videos, corruptData, { recursive: true });
    for (const name of ["left/empty.mp4", "right/text.avi"])
      writeFileSync(join(corruptData, name), name.includes("text") ? "no" : "");
    const settings = createMotionOptions({ data: corruptData, holdOut: 0, steps: 1 });
    await expect(train("action", settings)).rejects.toThrow(/2 of 10 clips cannot be read.*empty\.mp4.*text\.avi/s);
    expect((await train("action", { ...settings, skipUnreadable: true })).samples).toBe(8);
    await expect(evaluate(join(settings.out, "model.safetensors"), { data: corruptData })).rejects.toThrow(
      /2 of 10 clips.*evaluation files cannot be skipped.*empty\.mp4.*text\.avi/s,
    );
  });

  test("evaluate uses the run's test split, with or without the partition", async () => {
    const partition = createTempDirectory();
    const formatList = (...subjects) => subjects.flatMap((id) => [`left/p${id}.mp4`, `right/p${id}.mp4`]).join("\n");
    const lists = {
      trainlist01: formatList(0, 1),
      testlist01: formatList(2, 3),
      trainlist02: formatList(1, 2, 3),
      testlist02: formatList(0),
    };
    for (const [name, text] of Object.entries(lists)) writeFileSync(join(partition, `${name}.txt`), text);
    const { model, metrics } = await train("action", createOptions({ data: videos, partition, split: 2, steps: 0 }));
    expect(await evaluate(model, { data: videos, partition })).toMatchObject({ metrics, samples: 2, split: "test" });
    expect(await evaluate(model, { data: videos })).toMatchObject({ metrics, samples: 2, split: "held-out" });
  });

  test("evaluate uses the run's background and framePatterns", async () => {
    const directory = createTempDirectory();
    const longVideo = encodeClip(createStripeFrames(2, 0, 8), { rate: 2 });
    const table = join(directory, "clips.csv");
    const rows = [`${longVideo},0,1,right`, "frames,,,left"];
    writeFileSync(table, ["video,start,end,label", ...rows].join("\n"));
    mkdirSync(join(directory, "frames"));
    for (const name of ["color1.png", "depth1.png"])
      await fromPixels(createStripeFrames(0, 0)[0]).toFile(join(directory, "frames", name));
    const datasetOptions = { background: null, framePatterns: { rgb: "^color" } };
    const { model, metrics } = await train("action", createOptions({ data: table, ...datasetOptions, steps: 0 }));
    expect(await evaluate(model, { data: table })).toMatchObject({ metrics, samples: 2 });
  });

  test("warns if the teacher was trained on the holdout clips", async () => {
    const hasLeakWarning = async (holdOut) => {
      const { model } = await train("action", createMotionOptions({ holdOut, steps: 0 }));
      const { out } = await distill("action", createMotionOptions({ teacher: model, steps: 0 }));
      return readLog(out).some(({ text }) => /was trained on \d+ of the \d+ evaluated clips/.test(text));
    };
    expect([await hasLeakWarning(0), await hasLeakWarning(0.25)]).toEqual([true, false]);
  });

  test("warns if a group occurs in two splits", async () => {
    const table = join(createTempDirectory(), "clips.csv");
    const rows = ["left", "right"].flatMap((label) =>
      ["train", "test"].map((split, i) => `${join(videos, label, `p${i}.mp4`)},${label},ann,${split}`),
    );
    writeFileSync(table, ["video,label,person,split", ...rows].join("\n"));
    const { out } = await train("action", createOptions({ data: table, steps: 0 }));
    expect(readLog(out).map(({ text }) => text)).toContain(
      "ann: in both the training and the test data, so scores will be too high.",
    );
  });
});

describe("two streams", async () => {
  // The last feature maps are 1×1×1, so their batch norm sees one value per clip. With a batch of 4, batch statistics
  // differ so much from the running statistics that rounding decides the predicted class. Each batch of 12 holds all
  // six training clips twice, which gives the true class a probability of about 0.95 or more with every instruction set.
  const flowRecipe = { steps: 60, batch: 12, schedule: { warmupSteps: 0 }, optimizer: { lr: 5e-3 }, validateEvery: 60 };
  const flow = await train("action", createMotionOptions({ stream: "flow", splitVersion: 1, ...flowRecipe }));
  const untrained = await train("action", createMotionOptions({ splitVersion: 1, steps: 0 }));

  test("a flow model learns the direction of motion, and evaluate restores its holdout split", async () => {
    expect(flow).toMatchObject({ split: "held-out", samples: 2, metrics: { top1: 100 } });
    expect(await evaluate(flow.model, { data: videos, device: "cpu" })).toMatchObject({
      split: "held-out",
      samples: 2,
    });
  });

  test("eval and predict fuse an RGB model with a flow model", async () => {
    expect(untrained.metrics.top1).toBe(50);
    expect(runCliJson(["eval", untrained.model, "--fuse", flow.model, "--data", videos]).metrics.top1).toBe(100);
    const video = encodeClip([...createStripeFrames(-2, 0, 8), ...createStripeFrames(2, -16, 9)]);
    const [{ timeline }] = (await predict(untrained.model, video, { fuse: flow.model })).results;
    expect(timeline.map(({ name }) => name).slice(0, 4)).toEqual(["left", "left", "right", "right"]);
    expect(runCli(["predict", flow.model, video]).stdout).toMatch(/class +from \(s\).*\nleft +0\.00 +0\.32/);
    await expect(predict(flow.model, video, { fuse: teacher.model })).rejects.toThrow("has no class left, right");
  });

  test("distillation from a flow teacher is equal with and without the frame cache, and rereads a changed video", async () => {
    const copy = createTempDirectory();
    cpSync(videos, copy, { recursive: true, filter: (path) => !/p[23]\.mp4$/.test(path) });
    const computeStudentDigest = async () =>
      computeWeightDigest(
        (await distill("action", createMotionOptions({ data: copy, teacher: flow.model, steps: 2, holdOut: 0 }))).model,
      );
    vi.stubEnv("LISSOM_CACHE_GB", "0");
    onTestFinished(vi.unstubAllEnvs);
    const uncachedDigest = await computeStudentDigest();
    vi.unstubAllEnvs();
    expect(await computeStudentDigest()).toBe(uncachedDigest);
    cpSync(join(copy, "left/p0.mp4"), join(copy, "left/p1.mp4"));
    expect(await computeStudentDigest()).not.toBe(uncachedDigest);
  });
});

test("importModel names a checkpoint's classes, and train fine-tunes it to other classes", async () => {
  const file = join(createTempDirectory(), "weights.safetensors");
  const out = join(createTempDirectory(), "imported.safetensors");
  await writeSafetensors(file, { ...(await readSafetensors(teacher.model)), metadata: {} });
  const classes = readdirSync(join(data, "train"));
  const { card } = await importModel("action", file, { out, classes, size: 32, frames: 2 });
  expect(card).toMatchObject({ architecture: "i3d-w8", classes });
  const fineTuned = await train("action", { data: videos, init: out, steps: 1, batch: 2, out: createTempDirectory() });
  expect(await readModelCard(fineTuned.model)).toMatchObject({
    architecture: "i3d-w8",
    classes: ["left", "right"],
    input: { width: 32 },
  });
  await expect(evaluate(fineTuned.model, { data })).rejects.toThrow(/has no class circles-inwards/);
  expect(await bench(fineTuned.model)).toMatchObject({ job: "infer", model: "i3d-w8" });
});
