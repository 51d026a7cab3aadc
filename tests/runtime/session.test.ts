import { expect, test } from "vitest";
import { IMAGENET_NORMALIZATION } from "../../src/core/card.js";
import { createFileMetadata } from "../../src/core/file-metadata.js";
import { openExportedModel, openSession } from "../../src/runtime/node/session.js";
import { isWebGpuCompatible } from "../../src/runtime/onnx-file.js";
import { SKELETONS } from "../../src/runtime/pose/skeleton.js";
import { buildChainModel, createIntsAttribute } from "../support/onnx-chain.js";

const input = { width: 2, height: 1, ...IMAGENET_NORMALIZATION };
const card = { task: "pose", architecture: "custom", input, skeleton: SKELETONS.lsp };
const buildTransposeModel = (metadata) =>
  buildChainModel(["batch", 1, 2, 3], [["Transpose", createIntsAttribute("perm", [0, 3, 1, 2])]], metadata);
const pixels = { dtype: "uint8", shape: [1, 1, 2, 3], data: Uint8Array.of(1, 2, 3, 4, 5, 6) };

test.each(["native", "wasm"])("openSession runs an ONNX file on %s, and allows concurrent calls", async (backend) => {
  const session = await openSession(buildTransposeModel({ producer: "é" }), { backend, threads: 1 });
  expect(session).toMatchObject({ backend, metadata: { producer: "é" } });
  expect(session.inputs).toEqual([{ name: "pixels", dtype: "uint8", shape: ["batch", 1, 2, 3] }]);
  const result = { dtype: "float32", shape: [1, 3, 1, 2], data: Float32Array.of(1, 4, 2, 5, 3, 6) };
  expect(await Promise.all([session.run({ pixels }), session.run({ pixels })])).toEqual([{ result }, { result }]);
  await session.dispose();
});

test("openExportedModel returns a predictor, on the native backend if it is installed", async () => {
  const model = await openExportedModel(buildTransposeModel(createFileMetadata("model", { card, fingerprint: "abc" })));
  expect(model).toMatchObject({ card, backend: "native" });
  expect((await model.run(pixels)).shape).toEqual([1, 3, 1, 2]);
  await model.dispose();
});

test.each([
  ["a file without a model card", buildTransposeModel(), /has no model card/],
  [
    "a newer file",
    buildTransposeModel({ ...createFileMetadata("model", { card, fingerprint: "abc" }), version: "2" }),
    /newer lissom.*format 2/,
  ],
  [
    "a malformed card",
    buildTransposeModel(createFileMetadata("model", { card: { task: "pose" } })),
    /card\.architecture/,
  ],
  ["a truncated file", buildTransposeModel().subarray(0, 60), /not an ONNX file/],
  ["an empty file", new Uint8Array(), /not an ONNX file/],
  ["a web page", Buffer.from("<!doctype html><title>Not found</title>"), /not an ONNX file/],
  ["an unknown operator", buildChainModel([1], [["Levitate"]]), /cannot open it on native.*Levitate/s],
  ["a missing file", "absent.onnx", /absent\.onnx: no such file/],
])("openExportedModel rejects %s", async (_, source, message) => {
  await expect(openExportedModel(source)).rejects.toMatchObject({
    name: "UserError",
    message: expect.stringMatching(message),
  });
});

test("isWebGpuCompatible is false for int8 and 3D models", () => {
  const buildPoolModel = (kernel) => buildChainModel([1], [["MaxPool", createIntsAttribute("kernel_shape", kernel)]]);
  expect(
    [buildPoolModel([3, 3]), buildPoolModel([3, 3, 3]), buildChainModel([1], [["QuantizeLinear"]])].map(
      isWebGpuCompatible,
    ),
  ).toEqual([true, false, false]);
});
