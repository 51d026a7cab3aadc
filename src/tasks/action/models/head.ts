import { type Graph, type Node, SYMBOLIC } from "../../../graph/graph.js";
import { averagePool, conv, dropout, extentOf, reduce, repeatFrames, reshape, widen } from "../../../graph/layers.js";

/** The weight key prefix of the classifier, whose weights have one row per class. */
export const CLASSIFIER_KEY = "logits.conv3d";

/**
 * Adds the classifier to `stages`, the last of which holds the features [B, C, N, h, w]. `stepLogits` [B, classes, N]
 * classifies each time step. `logits` [B, classes] is the mean over all sliding windows of `windowSize` steps.
 */
export function buildClipHead(stages: readonly Node[], classCount: number, windowSize = 1): Graph {
  const features = stages[stages.length - 1];
  const applyClassifier = (x: Node): Node => reshape(conv(x, CLASSIFIER_KEY, classCount), classCount, SYMBOLIC);
  const stepFeatures = averagePool(widen(features), { kernel: extentOf(features).with(0, 1) });
  const windowFeatures =
    windowSize === 1
      ? stepFeatures
      : averagePool(repeatFrames(stepFeatures, windowSize), { kernel: [windowSize, 1, 1], stride: 1 });
  return {
    logits: reduce(applyClassifier(dropout(windowFeatures, "dropout", 0.5)), "mean", 2),
    stepLogits: applyClassifier(stepFeatures),
    features,
    ...Object.fromEntries(stages.map((stage, index) => [`stages.${index}`, stage])),
  };
}
