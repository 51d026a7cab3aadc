// Adds joints to a trained model. The base model is frozen, so its heatmaps do not change, and a small feature pyramid
// on its activations predicts the heatmaps of the added joints.

import type { PoseCard } from "../../../core/card.js";
import { addKeyPrefix, mapValues } from "../../../core/collections.js";
import { type Graph, listNodes, listWeights, type Node, rewriteGraph, type WeightSpec } from "../../../graph/graph.js";
import { add, channelsOf, concat, extentOf, maxPool, relu, resize } from "../../../graph/layers.js";
import { initializeWeight } from "../../../graph/weights.js";
import { CUSTOM_ARCHITECTURE, type Model } from "../../../models/model-file.js";
import { convNorm, getSequentialKeys } from "../../../models/resnet.js";
import { heatmapHead, heatmapOutputs } from "../models/head.js";

const BASE_KEY_PREFIX = "base.";
const BRANCH_CHANNEL_COUNT = 32;

const getHeight = (node: Node): number => node.shape[2];

function mapWeightSpecs(graph: Graph, transform: (spec: WeightSpec) => WeightSpec): Graph {
  return rewriteGraph(graph, (node) =>
    node.weights ? { ...node, weights: mapValues(node.weights, transform) } : node,
  );
}

/**
 * Returns one feature map for each resolution up to that of `heatmaps`, coarsest first: the first that a layer
 * resamples. In an encoder, that is the last map of its stage, which is less specific to the base joints than a head's.
 */
function findEncoderFeatures(heatmaps: Node): Node[] {
  const featuresByHeight = new Map<number, Node>();
  const dividesHeatmaps = (node: Node): boolean =>
    node.shape.length === 4 && extentOf(node).every((size, axis) => extentOf(heatmaps)[axis] % size === 0);
  for (const node of listNodes({ heatmaps })) {
    const input = node.inputs.at(0);
    const isResampled = input && node.shape.length === 4 && getHeight(node) !== getHeight(input);
    if (isResampled && node.op !== "reshape" && dividesHeatmaps(input)) {
      featuresByHeight.getOrInsert(getHeight(input), input);
    }
  }
  return [...featuresByHeight.values()].sort((a, b) => getHeight(a) - getHeight(b));
}

/** Builds the features of the added joints, at the resolution of the base model's `heatmaps`, which each level reads. */
function buildBranch(heatmaps: Node, headFeatures: Node | undefined): Node {
  const taps = [...findEncoderFeatures(heatmaps), ...(headFeatures ? [headFeatures] : []), heatmaps];
  let features: Node | undefined;
  for (const [level, levelTaps] of [...Map.groupBy(new Set(taps), getHeight).values()].entries()) {
    const applyConv = (x: Node, name: string, options = {}): Node =>
      convNorm(x, getSequentialKeys(`extension.${level}.${name}`), BRANCH_CHANNEL_COUNT, options);
    const size = extentOf(levelTaps[0]);
    const kernel = size.map((length, axis) => extentOf(heatmaps)[axis] / length);
    const inputs = levelTaps.includes(heatmaps) ? levelTaps : [...levelTaps, maxPool(heatmaps, { kernel })];
    const laterals = inputs.map((input, index) => applyConv(input, `lateral${index}`));
    const merged = relu(add(...laterals, ...(features ? [resize(features, size)] : [])));
    const filtered = relu(applyConv(merged, "depthwise", { kernel: 5, groups: BRANCH_CHANNEL_COUNT }));
    features = relu(applyConv(filtered, "pointwise"));
  }
  return features as Node;
}

/** Returns `graph` with the base model's weights as buffers, which training does not update, and without dropout. */
function freezeBase(graph: Graph): Graph {
  const frozenGraph = mapWeightSpecs(graph, (spec) =>
    spec.key.startsWith(BASE_KEY_PREFIX) ? { ...spec, statistic: true } : spec,
  );
  return rewriteGraph(frozenGraph, (node) => (node.op === "dropout" ? node.inputs[0] : node));
}

/** Returns `base` with an untrained branch for the joints that `card` has after those of `base`. */
export function extendPoseModel(base: Model<PoseCard>, card: PoseCard, seed: number): Model<PoseCard> {
  const baseGraph = mapWeightSpecs(base.graph, (spec) => ({ ...spec, key: BASE_KEY_PREFIX + spec.key }));
  const { heatmaps, features: headFeatures } = baseGraph;
  const hasHeadFeatures = headFeatures && String(extentOf(headFeatures)) === String(extentOf(heatmaps));
  const features = buildBranch(heatmaps, hasHeadFeatures ? headFeatures : undefined);
  const addedHeatmaps = heatmapHead(features, "extension.head", card.skeleton.joints.length - channelsOf(heatmaps));
  const graph = heatmapOutputs([
    { features: hasHeadFeatures ? headFeatures : features, heatmaps: concat([heatmaps, addedHeatmaps], 1) },
  ]);
  const baseWeights = addKeyPrefix(BASE_KEY_PREFIX, base.weights);
  const weights = listWeights(graph).map((spec) => [spec.key, baseWeights[spec.key] ?? initializeWeight(spec, seed)]);
  return {
    card: { ...card, architecture: CUSTOM_ARCHITECTURE, pretrained: base.card.pretrained },
    graph,
    trainingGraph: freezeBase(graph),
    weights: Object.fromEntries(weights),
  };
}
