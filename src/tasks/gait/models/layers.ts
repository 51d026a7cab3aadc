// Layers and the output head that the gait architectures share. Weight keys match OpenGait's checkpoints.

import { countElements } from "../../../core/ndarray.js";
import type { Graph, Node } from "../../../graph/graph.js";
import {
  add,
  batchNorm,
  type ConvOptions,
  conv,
  maxPool,
  partCosineLinear,
  partLinear,
  reduce,
  reshape,
  widen,
} from "../../../graph/layers.js";

// A clip has the shape [B, C, T, H, W].
export const CHANNEL_AXIS = 1;
const TIME_AXIS = 2;
export const HEIGHT_AXIS = 3;

/** OpenGait's weight initialization for every convolution and batch norm. */
export const OPENGAIT_INIT = { init: { xavier: 1 }, normInit: { mean: 1, normal: 0.02 } };
/** Options for a 2D layer that is applied to each frame independently. */
export const FRAMEWISE = { ...OPENGAIT_INIT, framewise: true };

export const PART_COUNT = 16;
export const EMBEDDING_DIM = 256;

/** Returns the weight key of a 2D module inside OpenGait's SetBlockWrapper, which applies it to every frame. */
export const getFramewiseKey = (key: string): string => `${key}.forward_block`;

/** A convolution with OpenGait's initialization, no bias and no normalization. */
export function biasFreeConv(x: Node, key: string, channelCount: number, options: ConvOptions): Node {
  return conv(x, key, channelCount, { bias: false, init: OPENGAIT_INIT.init, ...options });
}

/** [B, C, T, H, W] → [B, C, T, H / 2, W / 2]. */
export const spatialMaxPool = (clips: Node): Node => maxPool(clips, { kernel: [1, 2, 2] });

/** Set pooling: the maximum over time. [B, C, T, …] → [B, C, …]. */
export const temporalMaxPool = (clips: Node): Node => reduce(clips, "max", TIME_AXIS);

/** The mean over time. [B, C, T, …] → [B, C, …]. */
export const temporalMeanPool = (clips: Node): Node => reduce(clips, "mean", TIME_AXIS);

/** Upcasts to float32 and groups pixels into horizontal strips. [B, C, …, H, W] → [B, C, …, P, H·W / P]. */
export function reshapeToStrips(features: Node, partCount: number): Node {
  const pixelCount = countElements(features.shape.slice(-2));
  return reshape(widen(features), ...features.shape.slice(1, -2), partCount, pixelCount / partCount);
}

/** Horizontal pooling: the mean plus the maximum of each strip. [B, C, …, H, W] → [B, C, …, P]. */
export function horizontalPool(features: Node, partCount: number): Node {
  const strips = reshapeToStrips(features, partCount);
  const pixelAxis = features.shape.length - 1;
  return add(reduce(strips, "mean", pixelAxis), reduce(strips, "max", pixelAxis));
}

/** BNNeck: a batch norm and a cosine classifier. [B, D, P] → [B, classCount, P]. */
export function bnNeckClassifier(embeddings: Node, classCount: number): Node {
  const sampleShape = embeddings.shape.slice(1);
  const flattened = reshape(embeddings, countElements(sampleShape));
  const normalized = batchNorm(flattened, "BNNecks.bn1d", { init: OPENGAIT_INIT.normInit });
  return partCosineLinear(reshape(normalized, ...sampleShape), "BNNecks.fc_bin", classCount);
}

/** A linear embedding for each part, and BNNeck. [B, C, P] → `embeddings` [B, 256, P], `logits` [B, classCount, P]. */
export function bnNeckHead(partFeatures: Node, classCount: number): { embeddings: Node; logits: Node } {
  const embeddings = partLinear(partFeatures, "FCs.fc_bin", EMBEDDING_DIM);
  return { embeddings, logits: bnNeckClassifier(embeddings, classCount) };
}

/** GaitBase's head: temporal max pooling of `features` [B, C, T, H, W], horizontal pooling to 16 parts, and BNNeck. */
export function partHead(features: Node, classCount: number): Graph {
  return { ...bnNeckHead(horizontalPool(temporalMaxPool(features), PART_COUNT), classCount), features };
}
