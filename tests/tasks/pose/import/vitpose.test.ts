import { readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import sharp from "sharp";
import { expect, onTestFinished, test, vi } from "vitest";
import * as lissom from "../../../../dist/api/index.js";
import { withPredictor } from "../../../../src/backend/predictor.js";
import { mapValues } from "../../../../src/core/collections.js";
import {
  boxFromCorner,
  computeCropToImageAffine,
  expandToAspectRatio,
  invertAffine,
  scaleBox,
  transformPoint,
} from "../../../../src/core/geometry.js";
import { range } from "../../../../src/core/math.js";
import { writeSafetensors } from "../../../../src/formats/safetensors.js";
import { DEFAULT_POSE_MODEL } from "../../../../src/models/model-paths.js";
import { computeModelSize } from "../../../../src/models/model-size.js";
import { toOnnx } from "../../../../src/onnx/export/writer.js";
import { getCacheDirectory } from "../../../../src/platform/cache.js";
import { openExportedModel } from "../../../../src/runtime/node/session.js";
import { decodeUdpHeatmaps } from "../../../../src/runtime/pose/codecs.js";
import { SKELETONS } from "../../../../src/runtime/pose/skeleton.js";
import { buildGraph, openModel } from "../../../../src/tasks/model-loading.js";
import { describeVitPose } from "../../../../src/tasks/pose/import/vitpose.js";
import { createPoseAdapter } from "../../../../src/tasks/pose/teacher.js";
import { tensor } from "../../../../src/torch/functional.js";
import { withTensorScope } from "../../../support/engine.js";
import {
  computeMaxAbsError,
  computeRelativeError,
  createDeterministicArray,
  createDeterministicWeight,
} from "../../../support/golden.js";
import { startMockHub } from "../../../support/hub.js";
import { createSyntheticPoseDirectory, TINY_POSE_RECIPE } from "../../../support/runs.js";
import { createTempDirectory } from "../../../support/temp-directory.js";
import "../../../support/warm-engine.js";

/** Made by bench/vitpose_oracle.py. */
const oracle = JSON.parse(readFileSync(join(import.meta.dirname, "vitpose.json"), "utf8"));
const CPU = { device: "cpu", precision: "float32" };

/** A folder as the transformers library saves one. */
async function pretrained({ config, shapes }, backbone = {}) {
  const folder = createTempDirectory();
  const tensors = mapValues(shapes, (shape, key) => createDeterministicWeight({ key, shape }, 6));
  await writeSafetensors(join(folder, "model.safetensors"), { tensors, metadata: { format: "pt" } });
  const changed = { ...config, backbone_config: { ...config.backbone_config, ...backbone } };
  writeFileSync(join(folder, "config.json"), JSON.stringify(changed));
  return folder;
}

test.each(["simple", "classic"])("the %s decoder gives the library's heatmaps, exported or not", async (decoder) => {
  const model = await openModel(await pretrained(oracle.networks[decoder]));
  expect(model.card).toMatchObject({ udp: true, skeleton: { mirror: [2, 1, 0] } });
  const { shape, data } = createDeterministicArray("pixels", [1, 48, 32, 3]);
  const pixels = { dtype: "uint8", shape, data: Uint8Array.from(data, (u) => 128 + 128 * u) };
  const { heatmaps } = oracle.networks[decoder];
  expect(computeRelativeError(await withPredictor(model, CPU, ({ run }) => run(pixels)), heatmaps)).toBeLessThan(1e-5);
  expect(computeRelativeError(await (await openExportedModel(toOnnx(model))).run(pixels), heatmaps)).toBeLessThan(1e-5);
});

const card = await describeVitPose({ "head.conv.weight": { shape: [17] } }, { backbone_config: {} }, "vit", {});

test("a config of defaults is ViTPose-B on COCO", () => {
  expect(card).toMatchObject({ architecture: "vitpose-base-simple", skeleton: SKELETONS.coco });
  expect(Math.round(computeModelSize({ card, graph: buildGraph(card) }).parameters / 1e6)).toBe(86);
});

const crop = scaleBox(expandToAspectRatio(boxFromCorner(...oracle.box), card.input), 1.25);
const toImage = computeCropToImageAffine(crop, card.input);

test("a crop is within a pixel of the library's", () => {
  const ours = [transformPoint(toImage, { x: 1, y: 1 }), transformPoint(toImage, { x: 190, y: 254 })];
  expect(
    computeMaxAbsError(
      ours.flatMap(({ x, y }) => [x, y]),
      oracle.corners.flat(),
    ),
  ).toBeLessThan(1);
});

test("peaks are decoded to the library's places in the crop, at its edges too", () => {
  const ripples = createDeterministicArray("ripples", [oracle.peaks.length, 64, 48]);
  const data = ripples.data.map((ripple, at) => {
    const [a, b] = oracle.peaks[Math.floor(at / (64 * 48))];
    const [x, y] = [(at % 48) - a, (Math.floor(at / 48) % 64) - b];
    return 0.9 * Math.exp(-(x * x + y * y + x * y) / 8) + 0.05 * ripple;
  });
  const found = decodeUdpHeatmaps({ ...ripples, data }, crop, card);
  const ours = found.map((point) => transformPoint(invertAffine(toImage), point)).flatMap(({ x, y }) => [x, y]);
  // The library's crop has its last pixel on the box's edge.
  const theirs = oracle.keypoints.flatMap(([x, y]) => [
    ((x - crop.center.x) / crop.width + 0.5) * 191,
    ((y - crop.center.y) / crop.height + 0.5) * 255,
  ]);
  expect(computeMaxAbsError(ours, theirs)).toBeLessThan(1e-3);
  expect(
    computeMaxAbsError(
      found.map(({ score }) => score),
      oracle.scores,
    ),
  ).toBeLessThan(1e-6);
});

test.each([
  ["an unbiased grid", true, 48, 191 / 47],
  ["a grid of stride 2", false, 96, 2],
])(
  "heatmaps on %s are moved to the student's",
  withTensorScope((_, udp, cells, pitch) => {
    const own = { ...card, udp, skeleton: { joints: ["nose"] } };
    const columns = range(cells).map((cell) => cell * pitch);
    const maps = tensor(
      Array((cells * 4) / 3)
        .fill(columns)
        .flat(),
      [1, 1, (cells * 4) / 3, cells],
    );
    const { heatmaps } = createPoseAdapter(own, { ...own, udp: false }, "cpu").alignOutputs({ heatmaps: maps });
    expect(
      computeMaxAbsError(
        heatmaps.numbers().slice(0, 48),
        range(48).map((cell) => 4 * cell),
      ),
    ).toBeLessThan(1e-3);
  }),
);

test("what the graph does not do is refused", async () => {
  const open = async (changes) => openModel(await pretrained(oracle.networks.simple, changes));
  await expect(open({ num_experts: 6 })).rejects.toThrow(/config.json.*num_experts.*only 1/s);
  await expect(open({ out_indices: [1] })).rejects.toThrow(/must end with the last layer/);
  await expect(open({ hidden_size: 32 })).rejects.toThrow(/do not fit vitpose-2x32-h2-simple/);
  const folder = await pretrained(oracle.networks.simple);
  rmSync(join(folder, "config.json"));
  await expect(openModel(join(folder, "model.safetensors"))).rejects.toThrow(/need their config.json/);
});

test("a name on the Hub is predicted with, exported, imported, learnt from and trained on", async () => {
  const cache = createTempDirectory();
  onTestFinished(() => void vi.unstubAllEnvs());
  for (const name of readdirSync(getCacheDirectory()).filter((each) => each !== "hub"))
    symlinkSync(join(getCacheDirectory(), name), join(cache, name));
  vi.stubEnv("HF_ENDPOINT", await startMockHub(await pretrained(oracle.networks.simple)));
  vi.stubEnv("HF_TOKEN", "");
  vi.stubEnv("LISSOM_CACHE", cache);
  const picture = join(createTempDirectory(), "person.png");
  await sharp({ create: { width: 40, height: 60, channels: 3, background: "teal" } }).toFile(picture);
  const { results } = await lissom.predict("pose", picture, { detector: "none", device: "cpu" });
  expect(results[0].people[0].keypoints.map(({ name }) => name)).toEqual(["L_Wrist", "Nose", "R_Wrist"]);
  await expect(lissom.predict("gait", picture)).rejects.toThrow(/no default gait model/);

  const { relativeError: error } = await lissom.exportModel(DEFAULT_POSE_MODEL, {
    out: join(createTempDirectory(), "vit.onnx"),
  });
  expect(error).toBeLessThan(1e-5);
  const copy = await lissom.importModel("pose", DEFAULT_POSE_MODEL, {
    out: join(createTempDirectory(), "vit.safetensors"),
  });
  expect(copy.card.pretrained).toEqual({ source: DEFAULT_POSE_MODEL, licence: "Apache-2.0" });

  const data = await createSyntheticPoseDirectory({ train: 8, validation: 2, test: 2 });
  const options = {
    ...TINY_POSE_RECIPE,
    model: undefined,
    size: undefined,
    steps: 2,
    data,
    out: createTempDirectory(),
  };
  const unlabelled = dirname(picture);
  const run = await lissom.distill("pose", { ...options, unlabelled, detector: "none", init: DEFAULT_POSE_MODEL });
  expect(readFileSync(join(run.out, "recipe.yaml"), "utf8")).toContain(`teacher:\n  - ${DEFAULT_POSE_MODEL}`);
  const trained = await openModel(run.model);
  expect(trained.card.architecture).toBe("vitpose-2x16-h2-simple");
  const { weights } = await openModel(copy.model);
  const isStill = (key) => !key.endsWith("key.bias") && String(weights[key].data) === String(trained.weights[key].data);
  expect(Object.keys(weights).filter(isStill)).toEqual([]);
});
