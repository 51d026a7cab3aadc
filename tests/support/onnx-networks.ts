import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { create, toBinary } from "@bufbuild/protobuf";
import { ModelProtoSchema } from "onnx-buf";
import { IMAGENET_NORMALIZATION } from "../../src/core/card.js";
import { createFileMetadata } from "../../src/core/file-metadata.js";
import { buildChainModel, createIntsAttribute, createValueInfo } from "./onnx-chain.js";
import { createTempDirectory } from "./temp-directory.js";

const createFloatTensor = (name, dims, floatData) => ({ name, dataType: 1, dims: dims.map(BigInt), floatData });
const createInt64Tensor = (name, values) => ({
  name,
  dataType: 7,
  dims: [BigInt(values.length)],
  int64Data: values.map(BigInt),
});
const createNode = (opType, input, output, ...attribute) => ({ opType, input, output: [output], attribute });
const createAxisAttribute = (index) => ({ name: "axis", type: 2, i: BigInt(index) });

function writeOnnxFile(name, bytes) {
  const path = join(createTempDirectory(), `${name}.onnx`);
  writeFileSync(path, bytes);
  return path;
}

function writeGraph(graph) {
  const model = create(ModelProtoSchema, { irVersion: 6n, opsetImport: [{ version: 11n }], graph });
  return writeOnnxFile(graph.name, toBinary(ModelProtoSchema, model));
}

function writeExportedModel(card, shape, operations) {
  const header = { card: { architecture: "custom", ...card }, fingerprint: "abc" };
  return writeOnnxFile(card.task, buildChainModel(shape, operations, createFileMetadata("model", header)));
}

export const ARM_JOINTS = ["left_shoulder", "left_elbow", "left_wrist"];

/** Writes a pose model whose heatmaps are the blurred input image: the shoulder is red, the elbow green and the wrist blue. */
export function writeArmModel() {
  const input = { width: 96, height: 96, ...IMAGENET_NORMALIZATION };
  const card = {
    task: "pose",
    input,
    skeleton: {
      joints: ARM_JOINTS,
      mirror: null,
      limbs: [
        [0, 1],
        [1, 2],
      ],
    },
    peak: 255,
  };
  const blur = ["AveragePool", createIntsAttribute("kernel_shape", [3, 3]), createIntsAttribute("pads", [1, 1, 1, 1])];
  return writeExportedModel(
    card,
    ["batch", 96, 96, 3],
    [["Transpose", createIntsAttribute("perm", [0, 3, 1, 2])], blur],
  );
}

/** Writes a gait model whose embedding is the mean silhouette. */
export function writeGaitEnergyModel(modality = "silhouette") {
  const card = { task: "gait", input: { width: 44, height: 64, frames: 8, modality }, classes: 0 };
  const mean = ["ReduceMean", createIntsAttribute("axes", [1, 4]), { name: "keepdims", type: 2, i: 0n }];
  return writeExportedModel(card, ["batch", "frames", 64, 44, 1], [mean]);
}

/**
 * Writes a model with YOLOX's shapes, [1, 3, 640, 640] → [1, 8400, 85], whose input is BGR from 0 to 255. Each mostly
 * orange cell of the grid of `stride` is the center of a 160×320 detection of `classIndex` (0 is a person).
 */
export function writeYoloxModel({ stride = 16, classIndex = 0 } = {}) {
  const strides = [8, 16, 32];
  const heads = strides.map((headStride) => {
    const weights = Array(85 * 3).fill(0);
    weights.splice(4 * 3, 3, -0.2, 0.1, 0.1);
    const bias = [0.5, 0.5, Math.log(160 / headStride), Math.log(320 / headStride), headStride === stride ? -30 : -99];
    const classBiases = Array.from({ length: 80 }, (_, index) => (index === classIndex ? 3 : -9));
    const poolAttributes = ["kernel_shape", "strides"].map((name) =>
      createIntsAttribute(name, [headStride, headStride]),
    );
    return {
      initializer: [
        createFloatTensor(`w${headStride}`, [85, 3, 1, 1], weights),
        createFloatTensor(`b${headStride}`, [85], [...bias, ...classBiases]),
      ],
      node: [
        createNode("AveragePool", ["images"], `pooled${headStride}`, ...poolAttributes),
        createNode("Conv", [`pooled${headStride}`, `w${headStride}`, `b${headStride}`], `head${headStride}`),
        createNode("Reshape", [`head${headStride}`, "flat"], `cells${headStride}`),
      ],
    };
  });
  return writeGraph({
    name: "yolox",
    input: [createValueInfo("images", 1, [1, 3, 640, 640])],
    output: [createValueInfo("output", 1, [1, 8400, 85])],
    initializer: [createInt64Tensor("flat", [1, 85, -1]), ...heads.flatMap((head) => head.initializer)],
    node: [
      ...heads.flatMap((head) => head.node),
      createNode("Concat", ["cells8", "cells16", "cells32"], "all", createAxisAttribute(2)),
      {
        ...createNode("Split", ["all"], "", createAxisAttribute(1), createIntsAttribute("split", [4, 81])),
        output: ["boxes", "logits"],
      },
      createNode("Sigmoid", ["logits"], "scores"),
      createNode("Concat", ["boxes", "scores"], "joined", createAxisAttribute(1)),
      createNode("Transpose", ["joined"], "output", createIntsAttribute("perm", [0, 2, 1])),
    ],
  });
}

/**
 * Writes a model with PP-HumanSeg's shapes, [1, 3, 192, 192] → [1, 2, 192, 192], whose input is RGB from −1 to 1. It
 * classifies dark red pixels as a person.
 */
export function writeHumanSegModel() {
  return writeGraph({
    name: "humanseg",
    input: [createValueInfo("x", 1, [1, 3, 192, 192])],
    output: [createValueInfo("mask", 1, [1, 2, 192, 192])],
    initializer: [createFloatTensor("w", [2, 3, 1, 1], [0, 0, 0, 4, -8, 0]), createFloatTensor("b", [2], [3, 0])],
    node: [createNode("Conv", ["x", "w", "b"], "logits"), createNode("Sigmoid", ["logits"], "mask")],
  });
}
