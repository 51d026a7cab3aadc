import { IMAGENET_NORMALIZATION } from "../../src/core/card.js";
import { countElements } from "../../src/core/ndarray.js";
import { Random } from "../../src/core/random.js";
import { listWeights } from "../../src/graph/graph.js";
import { initializeWeight } from "../../src/graph/weights.js";
import { KEYPOINT_NORMALIZATION } from "../../src/runtime/action/keypoints.js";
import { SKELETONS } from "../../src/runtime/pose/skeleton.js";
import { buildActionModel, isKeypointModel } from "../../src/tasks/action/models/registry.js";
import { buildGaitModel, getModelModality, listGaitModelNames } from "../../src/tasks/gait/models/registry.js";
import { buildPoseModel } from "../../src/tasks/pose/models/registry.js";

/** Generating millions of random values would take longer than the tests, so a sequence of this length repeats. */
const RANDOM_PERIOD = 10007;

function selectInitializer({ key, shape }) {
  if (key.endsWith("running_var")) return { mean: 1.5, normal: 0.1 };
  if (shape.length > 1) return { normal: countElements(shape.slice(1)) ** -0.5 };
  return key.endsWith("weight") ? { mean: 1, normal: 0.1 } : { normal: 0.1 };
}

function createRandomWeight(weight) {
  const isGemExponent = countElements(weight.shape) === 1 && weight.init.constant > 1;
  if (isGemExponent) return initializeWeight(weight, 0);
  const sequence = initializeWeight({ ...weight, shape: [RANDOM_PERIOD], init: selectInitializer(weight) }, 0).data;
  const data = new Float32Array(countElements(weight.shape));
  for (let i = 0; i < data.length; i += RANDOM_PERIOD) data.set(sequence.subarray(0, data.length - i), i);
  return { dtype: "float32", shape: weight.shape, data };
}

/** Returns weights with which every layer affects the output: no norm is the identity, and no activation vanishes. */
function createRandomWeights(graph) {
  return Object.fromEntries(listWeights(graph).map((weight) => [weight.key, createRandomWeight(weight)]));
}

export const createTestModel = (card, graph) => ({ card, graph, weights: createRandomWeights(graph) });

export function createTestPoseCard(architecture, size = { height: 64, width: 128 }) {
  const skeleton = { joints: ["a", "b", "c"], mirror: null, limbs: [] };
  return { task: "pose", architecture, input: { ...size, ...IMAGENET_NORMALIZATION, channels: "bgr" }, skeleton };
}

export const TEST_KEYPOINT_INPUT = {
  ...KEYPOINT_NORMALIZATION,
  ...{ stream: "keypoints", width: 14, height: 1, frameRate: 8, frames: 8, stride: 1 },
  sampling: "consecutive",
  skeleton: SKELETONS.lsp,
  poseModel: { source: "pose.onnx", fingerprint: "abc" },
};

export function createTestActionCard(architecture, size = { height: 36, width: 48 }) {
  if (isKeypointModel(architecture))
    return { task: "action", architecture, input: TEST_KEYPOINT_INPUT, classes: [..."abcd"] };
  const sampling = { stream: "rgb", frameRate: 25, shortSide: 48, frames: 8, stride: 1, sampling: "consecutive" };
  return {
    task: "action",
    architecture,
    input: { ...size, ...IMAGENET_NORMALIZATION, ...sampling },
    classes: [..."abcd"],
  };
}

const BUILDERS = {
  pose(name) {
    const card = createTestPoseCard(name);
    return createTestModel(card, buildPoseModel(name, 3, card.input));
  },
  gait(architecture) {
    const input = { height: 64, width: 44, frames: 4, modality: getModelModality(architecture) };
    return createTestModel({ task: "gait", architecture, input, classes: 5 }, buildGaitModel(architecture, 5));
  },
  action(name) {
    const card = createTestActionCard(name);
    return createTestModel(card, buildActionModel(name, 4, card.input));
  },
};

export const buildTestModel = (task, name) => BUILDERS[task](name);

const width8GaitNames = listGaitModelNames(8);

/** A small model of every architecture family, as [task, name]. */
export const ARCHITECTURES = Object.entries({
  pose: [
    "mobilenetv2",
    "hourglass-2x32",
    "pyranet-1x36",
    "hrnet-w32",
    "resnet18",
    "resnet50",
    "vitpose-2x16-h2",
    "vitpose-1x16-h4-simple",
  ],
  gait: listGaitModelNames()
    .filter((name) => !name.includes("-large"))
    .map((name) => (width8GaitNames.includes(`${name}-w8`) ? `${name}-w8` : name)),
  action: [
    "tcn-w8",
    "stgcnpp-w6",
    "tsm-mobilenetv2",
    "edgenet-w8",
    "i3d-w8",
    "top-i3d-w8",
    "bottom-i3d-w8",
    "i2d-w8",
    "resnet18",
    "resnet50",
  ],
}).flatMap(([task, names]) => names.map((name) => [task, name]));

/** Returns random uint8 input for the model with this card. A pose model ignores `frameCount`, except as a seed. */
export function createRandomPixels({ task, input }, batchSize, frameCount) {
  const channelCount = input.mean?.length ?? (input.modality === "silhouette" ? 1 : 3);
  const shape = [batchSize, ...(task === "pose" ? [] : [frameCount]), input.height, input.width, channelCount];
  const random = new Random(batchSize, frameCount);
  return {
    dtype: "uint8",
    shape,
    data: Uint8Array.from({ length: countElements(shape) }, () => random.uniform(0, 256)),
  };
}
