import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { createFloat32Array } from "../../../src/core/ndarray.js";
import { Random } from "../../../src/core/random.js";
import { writeImage } from "../../../src/media/images.js";
import {
  computeCenterCropRegion,
  cropAndResizeClip,
  selectClipFrameIndices,
} from "../../../src/runtime/action/clips.js";
import { fuseLogits, scoreWindows, summarizeActivity } from "../../../src/runtime/action/timeline.js";
import { resolveClassIndices } from "../../../src/tasks/action/datasets/class-names.js";
import { createFrameReader, selectFrames } from "../../../src/tasks/action/datasets/decoding.js";
import { createActionCard } from "../../../src/tasks/action/defaults.js";
import { computeAccuracy } from "../../../src/tasks/action/metrics.js";
import { createHoldoutRecord, restoreHoldout, selectLegacyHoldoutSamples } from "../../../src/tasks/action/splits.js";
import { createActionAdapter } from "../../../src/tasks/action/teacher.js";
import { getTeacherView, sampleCropRegion } from "../../../src/tasks/action/transforms.js";
import { copyToDevice } from "../../../src/torch/functional.js";
import { interpolate } from "../../../src/torch/nn-functional.js";
import { withTensorScope } from "../../support/engine.js";
import { computeMaxAbsError } from "../../support/golden.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import { createRgbFrame } from "../../support/video.js";

const PAPER_INPUT = createActionCard("i3d", ["a", "b"]).input;
const createClipInput = (overrides) => ({ ...PAPER_INPUT, ...overrides });

test("selectClipFrameIndices centers or offsets a clip, loops a short video, and samples uniformly with spread", () => {
  const input = createClipInput({ frames: 4, stride: 2 });
  expect(selectClipFrameIndices(20, input)).toEqual([6, 8, 10, 12]);
  expect([0, 0.999].map((position) => selectClipFrameIndices(20, input, position)[0])).toEqual([0, 12]);
  expect([selectClipFrameIndices(5, input), selectClipFrameIndices(1, input)]).toEqual([
    [0, 2, 4, 1],
    [0, 0, 0, 0],
  ]);
  expect(selectClipFrameIndices(100, { ...input, sampling: "spread" })).toEqual([12, 37, 62, 87]);
});

test("sampleCropRegion samples TSN's 10 sizes and 13 offsets, and flips with probability 0.5", () => {
  const frame = { width: 341, height: 256 };
  const augment = { scales: [1, 0.875, 0.75, 0.66], mirrorChance: 0.5 };
  const regions = range(4000).map((seed) => sampleCropRegion(frame, 224, augment, new Random(seed)));
  const shapes = Map.groupBy(regions, ({ width, height }) => `${width}x${height}`);
  const expected = "168x168 168x192 192x168 192x192 192x224 224x192 224x224 224x256 256x224 256x256";
  expect([...shapes.keys()].sort()).toEqual(expected.split(" "));
  const offsets = new Set(shapes.get("224x224").map(({ left, top }) => `${left / 29}${top / 8}`));
  expect([...offsets].sort()).toEqual("00 02 04 11 13 20 22 24 31 33 40 42 44".split(" "));
  expect(regions.filter(({ flipped }) => flipped).length / 4000).toBeCloseTo(0.5, 1);
  expect(computeCenterCropRegion(frame, PAPER_INPUT)).toEqual({ left: 58, top: 16, width: 224, height: 224 });
});

test(
  "cropAndResizeClip matches libtorch's bilinear interpolation",
  withTensorScope(() => {
    const frame = createRgbFrame(20, 14, (x, y) => [(x * 37 + y * 11) % 256, (x * y * 7) % 256, 255 - x * 12]);
    const { data } = cropAndResizeClip(
      [frame],
      { left: 3, top: 2, width: 13, height: 11 },
      createClipInput({ width: 8, height: 8 }),
    );
    const image = copyToDevice({ dtype: "uint8", shape: [1, 14, 20, 3], data: frame.data })
      .to("float32")
      .moveAxis(3, 1);
    const expected = interpolate(image.slice(2, 2, 13).slice(3, 3, 16), [8, 8], { mode: "bilinear" });
    expect(computeMaxAbsError([...data], expected.moveAxis(1, 3))).toBeLessThan(0.6);
  }),
);

test("cropAndResizeClip negates only the x component of flow on a horizontal flip", () => {
  const frame = { width: 2, height: 1, channels: 2, data: Uint8Array.of(200, 10, 100, 20) };
  const input = createClipInput({ width: 2, height: 1, stream: "flow" });
  expect([...cropAndResizeClip([frame], { left: 0, top: 0, width: 2, height: 1, flipped: true }, input).data]).toEqual([
    155, 20, 55, 10,
  ]);
});

test("createFrameReader reads stored flow images, and rescales their values with the frame size", async () => {
  const directory = join(createTempDirectory(), "clip");
  mkdirSync(directory);
  for (const [name, value] of Object.entries({ x_1: 208, y_1: 88 })) {
    await writeImage(
      join(directory, `${name}.png`),
      createRgbFrame(16, 8, () => [value, value, value]),
    );
  }
  const reader = await createFrameReader({ path: directory }, { stream: "flow", frameRate: 25, shortSide: 4 });
  const [{ data, ...size }] = await selectFrames(reader.readFrames(), [0]);
  expect([reader.stream, size, data[0], data[1]]).toEqual(["flow", { width: 8, height: 4, channels: 2 }, 168, 108]);
  await expect(createFrameReader({ path: directory }, { ...PAPER_INPUT })).rejects.toThrow(
    "contains only optical flow",
  );
});

test("getTeacherView covers the student's time range at the teacher's frame rate and stride", () => {
  const view = getTeacherView(
    createClipInput({ frameRate: 30, stride: 3 }),
    createClipInput({ frames: 10, stride: 5, width: 32 }),
  );
  expect(view).toMatchObject({ frames: 20, stride: 3, width: 224 });
});

test(
  "createActionAdapter applies the teacher's channel order and normalization, not the student's",
  withTensorScope(() => {
    const createCard = (normalization) => ({ classes: ["a"], input: createClipInput(normalization) });
    const { getInput } = createActionAdapter(
      createCard({ channels: "bgr", mean: [0.5, 0, 0], std: [0.25, 1, 1] }),
      createCard({}),
      "cpu",
    );
    const clips = copyToDevice({ dtype: "uint8", shape: [1, 1, 1, 1, 3], data: Uint8Array.of(0, 0, 255) });
    expect(getInput({ clips }).numbers()).toEqual([2, 0, 0]);
  }),
);

test("computeAccuracy breaks ties by the lower index, and counts a NaN score as incorrect", () => {
  const predictions = [
    { scores: [1, 1, 0, 0, 0, 0], label: 0, className: "a" },
    { scores: [1, 1, 0, 0, 0, 0], label: 1, className: "b" },
    { scores: [1, 1, 0, 0, 0, 0], label: 5, className: "b" },
    { scores: [Number.NaN, 0, 0, 0, 0, 0], label: 0, className: "a" },
  ];
  expect(computeAccuracy(predictions)).toEqual({ metrics: { top1: 25, top5: 50 }, breakdown: { a: 50, b: 0 } });
});

test("fuseLogits averages probabilities or logits, and resolveClassIndices matches classes by name", () => {
  const streams = [
    [Math.log(9), 0],
    [0, 0],
  ];
  expect(computeMaxAbsError(fuseLogits(streams), [0.7, 0.3])).toBeLessThan(1e-12);
  expect(computeMaxAbsError(fuseLogits(streams, "logits"), [0.75, 0.25])).toBeLessThan(1e-12);
  expect(resolveClassIndices(["push ups", "sit"], ["Sit", "PushUps"], "m")).toEqual([1, 0]);
});

test("scoreWindows scores each window as soon as its frames are available", async () => {
  const card = {
    classes: ["dark", "light"],
    input: createClipInput({ width: 2, height: 2, shortSide: 2, frames: 5, stride: 2 }),
  };
  let frameIndex = 0;
  const scoredFrameIndices = [];
  function* generateFrames() {
    for (; frameIndex < 44; frameIndex++) yield createRgbFrame(2, 2, () => Array(3).fill(frameIndex < 20 ? 0 : 9));
  }
  const run = async ({ data }) => {
    scoredFrameIndices.push(frameIndex);
    return createFloat32Array([4, data[0]]);
  };
  const { classes, timeline } = summarizeActivity([await scoreWindows({ card, run }, generateFrames())], card.classes);
  expect(scoredFrameIndices).toEqual([9, 19, 29, 39, 44]);
  expect(timeline.map(({ start, end, name }) => `${start}-${end} ${name}`)).toEqual([
    "0-0.4 dark",
    "0.4-0.8 dark",
    "0.8-1.2 light",
    "1.2-1.6 light",
    "1.36-1.76 light",
  ]);
  expect(classes[0].name).toBe("light");
});

describe("holdout split", () => {
  const createSample = (label, group, index) => ({ path: `/none/${label}/${group}-${index}.mp4`, label, group });
  const samples = [
    ...["walk", "run"].flatMap((label) =>
      range(40).map((index) => createSample(label, `${label}${index % 20}`, index)),
    ),
    createSample("rare", "only", 0),
  ];

  test("selectLegacyHoldoutSamples takes whole groups from every class that has more than one", () => {
    const holdout = selectLegacyHoldoutSamples(samples, 0.1);
    expect([...Map.groupBy(holdout, ({ label }) => label)].map(([label, { length }]) => [label, length])).toEqual([
      ["walk", 4],
      ["run", 4],
    ]);
    expect(new Set(holdout.map(({ group }) => group)).size).toBe(4);
    expect(selectLegacyHoldoutSamples(samples.toReversed(), 0.1).toReversed()).toEqual(holdout);
    expect(selectLegacyHoldoutSamples(samples, 0)).toEqual([]);
  });

  test("restoreHoldout finds the holdout in the same dataset, but not in another with the same groups", () => {
    const holdout = selectLegacyHoldoutSamples(samples, 0.1);
    expect(restoreHoldout([...samples, createSample("walk", "new", 0)], createHoldoutRecord(holdout))).toEqual(holdout);
    expect(
      restoreHoldout(
        samples.map((sample) => ({ ...sample, path: `${sample.path}.avi` })),
        createHoldoutRecord(holdout),
      ),
    ).toEqual([]);
  });
});
