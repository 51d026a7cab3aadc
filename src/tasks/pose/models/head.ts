import type { Size } from "../../../core/geometry.js";
import type { Graph, Node } from "../../../graph/graph.js";
import { conv } from "../../../graph/layers.js";

/** The ratio of every pose model's input size to its heatmap size. */
export const HEATMAP_STRIDE = 4;

/** Target heatmaps are nearly all zero, so a head converges much faster from near-zero weights than from the default. */
export const HEAD_INIT = { normal: 0.001 };

/** Returns the standard deviation of a target Gaussian, in heatmap pixels, for a model's input size. */
export function computeDefaultSigma({ width, height }: Size): number {
  return Math.max(1, Math.max(width, height) / 128);
}

/** A 1×1 convolution that predicts one heatmap for each joint. [B, C, h, w] → [B, jointCount, h, w]. */
export function heatmapHead(features: Node, key: string, jointCount: number): Node {
  return conv(features, key, jointCount, { init: HEAD_INIT });
}

/** Names a pose model's outputs: `heatmaps.N` and `features.N` for stage N, and `heatmaps` and `features` for the last. */
export function heatmapOutputs(stages: readonly { heatmaps: Node; features: Node }[]): Graph {
  const numberedOutputs = stages.flatMap((stage, stageIndex) =>
    Object.entries(stage).map(([name, node]) => [`${name}.${stageIndex}`, node]),
  );
  return { ...stages.at(-1), ...Object.fromEntries(numberedOutputs) };
}
