import { readFileSync } from "node:fs";
import { join } from "node:path";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { ModelProtoSchema } from "onnx-buf";
import { beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { createEnginePredictor } from "../../src/backend/predictor.js";
import { getPredictionOutput } from "../../src/core/card.js";
import { listNodes } from "../../src/graph/graph.js";
import { conv, input, relu } from "../../src/graph/layers.js";
import { prepareForExport } from "../../src/onnx/export/simplify.js";
import { computeRelativeError } from "../../src/onnx/export/verification.js";
import { encodeFloat16Weights, encodeFloat32Weights } from "../../src/onnx/export/weight-encoding.js";
import { serializeOnnxModel, toOnnx } from "../../src/onnx/export/writer.js";
import { absorbNorms } from "../../src/onnx/quantization/absorb-norms.js";
import { OnnxQuantizer } from "../../src/onnx/quantization/quantizer.js";
import { openExportedModel, openSession } from "../../src/runtime/node/session.js";
import { liveTensorCount, scope } from "../../src/torch/scope.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { hasOnnxChecker, runOnnxChecker } from "./checker.js";
import { CUSTOM_MODELS } from "./custom-models.js";
import { ARCHITECTURES, buildTestModel, createRandomPixels, createTestModel, createTestPoseCard } from "./models.js";

const MODELS = [
  ...ARCHITECTURES.map(([task, name]) => [`${task} ${name}`, () => buildTestModel(task, name)]),
  ...Object.entries(CUSTOM_MODELS).map(([name, buildModel]) => [`custom ${name}`, buildModel]),
];

/** Returns the relative error of the ONNX file `bytes` against `model` on libtorch. */
async function computeExportError(model, bytes, batches, backend) {
  using reference = createEnginePredictor(model, { device: "cpu", precision: "float32" });
  const exported = await openExportedModel(bytes, { backend });
  return await computeRelativeError(reference, exported, batches).finally(exported.dispose);
}

function exportInt8(model, batches, floatFraction = 0) {
  using quantizer = OnnxQuantizer.calibrate(model, batches);
  const candidate = quantizer.createCandidate(floatFraction);
  return { ...candidate, bytes: candidate.serialize(model.card) };
}

const listOnnxNodes = (bytes) => fromBinary(ModelProtoSchema, bytes).graph.node;
const countNodes = (nodes, opType) => nodes.filter((node) => node.opType === opType).length;

/** Returns the nodes of a file after ONNX Runtime's graph optimizations. */
async function listOptimizedNodes(bytes) {
  process.env.ORT_DISABLE_TELEMETRY = "1";
  const { InferenceSession } = await import("onnxruntime-node");
  const optimizedModelFilePath = join(createTempDirectory(), "optimized.onnx");
  await (await InferenceSession.create(bytes, { optimizedModelFilePath, logSeverityLevel: 3 })).release();
  return listOnnxNodes(readFileSync(optimizedModelFilePath));
}

describe.each(MODELS)("the export of %s", (_, buildModel) => {
  let model, calibrationBatches, fp32Bytes, int8Export;
  beforeAll(() => {
    model = buildModel();
    calibrationBatches = [createRandomPixels(model.card, 1, 2)];
    fp32Bytes = toOnnx(model);
    int8Export = exportInt8(model, calibrationBatches);
    return () => {
      model = fp32Bytes = int8Export = undefined;
    };
  });

  test("matches libtorch at any batch size and frame count", async () => {
    const longClips = model.card.task === "pose" ? [] : [createRandomPixels(model.card, 1, 7)];
    const batches = [createRandomPixels(model.card, 2, 1), ...calibrationBatches, ...longClips];
    expect(await computeExportError(model, fp32Bytes, batches)).toBeLessThan(1e-4);
  });

  test("stays close to libtorch in int8", async () => {
    expect(int8Export.layers).toBeGreaterThan(0);
    expect(await computeExportError(model, int8Export.bytes, calibrationBatches)).toBeLessThan(0.1);
  });

  test.skipIf(!hasOnnxChecker)("passes the ONNX checker in every precision", async () => {
    for (const bytes of [fp32Bytes, toOnnx(model, encodeFloat16Weights), int8Export.bytes]) {
      expect(await runOnnxChecker(bytes)).toBe("valid");
    }
  });
});

test.each([
  ["pose", "pyranet-1x36"],
  ["gait", "gaitpart"],
  ["action", "i3d-w8"],
])("the WASM backend runs a %s export in each precision", async (task, name) => {
  const model = buildTestModel(task, name);
  const batches = [createRandomPixels(model.card, 1, 5)];
  expect(await computeExportError(model, toOnnx(model), batches, "wasm")).toBeLessThan(1e-4);
  expect(await computeExportError(model, toOnnx(model, encodeFloat16Weights), batches, "wasm")).toBeLessThan(1e-2);
  expect(await computeExportError(model, exportInt8(model, batches).bytes, batches, "wasm")).toBeLessThan(0.1);
});

test.each([
  ["pose", "hourglass-2x32", ["batch", 64, 128, 3], ["batch", 3, 16, 32]],
  ["gait", "gaitbase-w8", ["batch", "frames", 64, 44, 1], ["batch", 256, 16]],
  ["action", "i2d-w8", ["batch", "frames", 36, 48, 3], ["batch", 4]],
])("a %s export has a uint8 input, one output and the model card", async (task, name, inputShape, outputShape) => {
  const model = buildTestModel(task, name);
  const { inputs, outputs, metadata, dispose } = await openSession(toOnnx(model));
  onTestFinished(dispose);
  expect(inputs).toEqual([{ name: "pixels", dtype: "uint8", shape: inputShape }]);
  expect(outputs).toEqual([{ name: getPredictionOutput({ task }), dtype: "float32", shape: outputShape }]);
  expect(metadata).toMatchObject({ lissom: "model", version: "1" });
  expect(JSON.parse(metadata.header).card).toEqual(model.card);
});

test("toOnnx folds norms, prunes unused heads, and convolves frames in 2D without intermediate transposes", () => {
  const nodes = listOnnxNodes(toOnnx(buildTestModel("gait", "gaitbase-w8")));
  expect(["Conv", "BatchNormalization", "MatMul"].map((opType) => countNodes(nodes, opType))).toEqual([12, 0, 1]);
  const opTypes = nodes.map(({ opType }) => opType);
  const backboneOpTypes = opTypes.slice(opTypes.indexOf("Conv"), opTypes.lastIndexOf("Conv"));
  expect(new Set(backboneOpTypes)).toEqual(new Set(["Conv", "Relu", "Add"]));
});

test.each([
  ["gait", "deepgaitv2-10-w8"],
  ["action", "resnet18"],
  ["action", "i2d-w8"],
  ["action", "edgenet-w8"],
])("the export of %s %s has no 3D operator", (task, modelName) => {
  const kernelShapes = listOnnxNodes(toOnnx(buildTestModel(task, modelName))).flatMap(({ attribute }) =>
    attribute.filter(({ name }) => name === "kernel_shape"),
  );
  expect(new Set(kernelShapes.map(({ ints }) => ints.length))).toEqual(new Set([2]));
});

test("encodeFloat16Weights halves the file size, and keeps float32 for a weight that would overflow", async () => {
  const model = buildTestModel("gait", "gaitbase-w8");
  expect(toOnnx(model, encodeFloat16Weights).length / toOnnx(model).length).toBeLessThan(0.51);
  model.weights["FCs.fc_bin"].data[0] = 1e6;
  const batches = [createRandomPixels(model.card, 1, 2)];
  expect(await computeExportError(model, toOnnx(model, encodeFloat16Weights), batches)).toBeLessThan(1e-2);
});

test.each([
  ["pose", "hourglass-2x32"],
  ["pose", "mobilenetv2"],
  ["action", "edgenet-w8"],
  ["gait", "deepgaitv2-10-w8"],
  ["action", "top-i3d-w8"],
])("the int8 export of %s %s stays quantized from its first layer to its head", async (task, name) => {
  const model = buildTestModel(task, name);
  const nodes = await listOptimizedNodes(exportInt8(model, [createRandomPixels(model.card, 1, 4)]).bytes);
  const opTypes = nodes.map(({ opType }) => opType);
  const backboneOpTypes = opTypes.slice(opTypes.indexOf("QLinearConv"), opTypes.lastIndexOf("QLinearConv"));
  expect(backboneOpTypes.length).toBeGreaterThan(20);
  const quantizedOpPattern = /^(QLinear\w+|NhwcMaxPool|Clip|Gather|Reshape|Shape|Concat)$/;
  expect(backboneOpTypes.filter((opType) => !quantizedOpPattern.test(opType))).toEqual([]);
  expect([countNodes(nodes, "QuantizeLinear"), countNodes(nodes, "DequantizeLinear")]).toEqual([1, 0]);
});

test("keeping the most sensitive layers in float halves the error, and ONNX Runtime does not quantize them", async () => {
  const model = buildTestModel("gait", "gaitbase-w8");
  const batches = [createRandomPixels(model.card, 2, 4)];
  const fullyQuantized = exportInt8(model, batches, 0);
  const mixed = exportInt8(model, batches, 0.9);
  expect(fullyQuantized.floatLayers).toBe(0);
  expect(mixed.floatLayers).toBeLessThan(mixed.layers);
  const fullyQuantizedError = await computeExportError(model, fullyQuantized.bytes, batches);
  expect(await computeExportError(model, mixed.bytes, batches)).toBeLessThan(fullyQuantizedError / 2);
  const int8Convs = listOnnxNodes(mixed.bytes).filter(
    ({ opType, input }) => opType === "Conv" && input[1].startsWith("Dequantize"),
  );
  expect(countNodes(await listOptimizedNodes(mixed.bytes), "QLinearConv")).toBe(int8Convs.length);
});

test("the int8 export tolerates channels with very different scales, and channels with zero weights", async () => {
  const balanced = buildTestModel("gait", "gaitbase-w8");
  const unbalanced = buildTestModel("gait", "gaitbase-w8");
  const block = "Backbone.forward_block.layer1.0";
  for (const { weights } of [balanced, unbalanced]) weights[`${block}.bn2.weight`].data[1] = 0;
  // The two models are equivalent, but one channel between the two convolutions is 50 times as large.
  for (const role of ["weight", "bias"]) unbalanced.weights[`${block}.bn1.${role}`].data[0] *= 50;
  const { data } = unbalanced.weights[`${block}.conv2.weight`];
  for (const index of data.keys()) if (index % 72 < 9) data[index] /= 50;
  const batches = [createRandomPixels(balanced.card, 2, 4)];
  const computeInt8Error = (model) => computeExportError(model, exportInt8(model, batches).bytes, batches);
  expect(await computeInt8Error(unbalanced)).toBeLessThan(1.5 * (await computeInt8Error(balanced)));
});

describe("absorbNorms", () => {
  const exportWithAbsorbedNorms = (model) =>
    scope(() => {
      const module = absorbNorms(prepareForExport(model), createRandomPixels(model.card, 1));
      const normCount = listNodes(module.graph).filter(({ op }) => op === "affine").length;
      return { normCount, bytes: serializeOnnxModel(module, { encodeWeights: encodeFloat32Weights }) };
    });

  test.each([
    ["hourglass-2x32", 9],
    ["pyranet-1x36", 19],
  ])("removes pre-activation norms from %s and preserves its output", async (name, expectedNormCount) => {
    const model = buildTestModel("pose", name);
    const { normCount, bytes } = exportWithAbsorbedNorms(model);
    expect(normCount).toBe(expectedNormCount);
    expect(await computeExportError(model, bytes, [createRandomPixels(model.card, 2)])).toBeLessThan(1e-4);
  });

  test.each([-1, 0, 1e-6])("keeps a norm that scales a channel by %s", async (scale) => {
    const model = buildTestModel("pose", "hourglass-2x32");
    model.weights["layer3.0.bn1.weight"].data[0] = scale;
    const { normCount, bytes } = exportWithAbsorbedNorms(model);
    expect(normCount).toBe(10);
    expect(await computeExportError(model, bytes, [createRandomPixels(model.card, 2)])).toBeLessThan(1e-4);
  });
});

test.each([
  { kernel: 7, stride: 2 },
  { kernel: 3, stride: 1 },
  { kernel: 4, stride: 2, padding: "same" },
  { kernel: 4, stride: 4, padding: 0 },
  { kernel: 1, stride: 2 },
])("emitPackedStem packs four pixels for a first convolution with %o", async (options) => {
  const heatmaps = conv(relu(conv(input(3, 9, 12), "stem", 8, options)), "head", 3);
  const model = createTestModel(createTestPoseCard("custom", { height: 9, width: 12 }), { heatmaps });
  const batches = [createRandomPixels(model.card, 2)];
  const { bytes } = exportInt8(model, batches);
  const convWeights = fromBinary(ModelProtoSchema, bytes).graph.initializer.filter(({ dims }) => dims.length === 4);
  expect(convWeights.map(({ dims }) => dims[1])).toEqual([12n]);
  expect(await computeExportError(model, bytes, batches)).toBeLessThan(0.03);
});

test.skipIf(!hasOnnxChecker)("runOnnxChecker rejects a file whose nodes are not in topological order", async () => {
  const modelProto = fromBinary(ModelProtoSchema, toOnnx(buildTestModel("gait", "gaitbase-w8")));
  modelProto.graph.node.reverse();
  expect(await runOnnxChecker(toBinary(ModelProtoSchema, modelProto))).toMatch(/topologically sorted/);
});

test("float and int8 exports leak no tensors", () => {
  const model = buildTestModel("pose", "hourglass-2x32");
  const initialTensorCount = liveTensorCount();
  toOnnx(model);
  exportInt8(model, [createRandomPixels(model.card, 1)]);
  expect(liveTensorCount()).toBe(initialTensorCount);
});
