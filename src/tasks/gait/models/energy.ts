import type { Graph, Node } from "../../../graph/graph.js";
import { channelsOf, extentOf, partLinear, relu, reshape } from "../../../graph/layers.js";
import { convNorm, getSequentialKeys } from "../../../models/resnet.js";
import { bnNeckClassifier, horizontalPool, OPENGAIT_INIT, PART_COUNT, temporalMeanPool } from "./layers.js";

/** Each layer's channel count, as a multiple of the width, and its window. */
const LAYERS = [
  { widthFactor: 1, kernel: 5, stride: 2 },
  { widthFactor: 2, kernel: 3, stride: 2 },
  { widthFactor: 4, kernel: 3, stride: 1 },
  { widthFactor: 4, kernel: 3, stride: 1 },
];

/**
 * A convolutional network on the gait energy image, which is the mean silhouette, with GaitBase's head. It runs once
 * for a sequence of any length, so on a CPU it trains on more sequences and frames than a per-frame network can.
 */
export function buildGaitEnergy(clips: Node, classCount: number, width: number): Graph {
  const featureMap = LAYERS.reduce(
    (x, { widthFactor, ...window }, index) =>
      relu(convNorm(x, getSequentialKeys(`energy.${index}`), widthFactor * width, { ...OPENGAIT_INIT, ...window })),
    temporalMeanPool(clips),
  );
  const channelCount = channelsOf(featureMap);
  const embeddings = partLinear(horizontalPool(featureMap, PART_COUNT), "FCs.fc_bin", channelCount);
  // Like those of the other models, `features` have a time axis.
  const features = reshape(featureMap, channelCount, 1, ...extentOf(featureMap));
  return { embeddings, logits: bnNeckClassifier(embeddings, classCount), features };
}
