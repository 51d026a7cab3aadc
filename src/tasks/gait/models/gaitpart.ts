import { type Graph, type Node, SYMBOLIC } from "../../../graph/graph.js";
import {
  add,
  averagePool,
  channelsOf,
  concat,
  extentOf,
  leakyRelu,
  maxPool,
  multiply,
  partLinear,
  reshape,
  sigmoid,
  split,
} from "../../../graph/layers.js";
import { biasFreeConv, getFramewiseKey, horizontalPool, spatialMaxPool, temporalMaxPool } from "./layers.js";

const PART_COUNT = 16;

/** Focal convolution: convolves `stripCount` horizontal strips independently, by folding them into the time axis. */
function focalConv(x: Node, layerIndex: number, channelCount: number, { stripCount = 1, kernel = 3 } = {}): Node {
  const [, height, width] = extentOf(x);
  const strips = reshape(x, channelsOf(x), SYMBOLIC, height / stripCount, width);
  const key = `${getFramewiseKey("Backbone")}.feature.${layerIndex}.conv`;
  const convolved = biasFreeConv(strips, key, channelCount, { framewise: true, kernel });
  return reshape(leakyRelu(convolved), channelCount, ...extentOf(x));
}

/** Computes one part's attention weight for each channel and frame. [B, C, T, 1] → [B, C, T, 1]. */
function channelAttention(part: Node, key: string, kernel: number): Node {
  const channelCount = channelsOf(part);
  const sequence = reshape(part, channelCount, SYMBOLIC);
  const hidden = leakyRelu(biasFreeConv(sequence, `${key}.0.conv`, channelCount / 4, { kernel: 3 }));
  return reshape(sigmoid(biasFreeConv(hidden, `${key}.2.conv`, channelCount, { kernel })), channelCount, SYMBOLIC, 1);
}

/** The micro-motion template builder: pools `partFeatures` [B, C, T, P] over the attention's receptive field. */
function microMotionBlock(partFeatures: Node, kernel: number): Node {
  const receptiveField = kernel + 2;
  const pooling = { kernel: [receptiveField, 1], stride: 1, padding: [receptiveField >> 1, 0] };
  const attention = split(partFeatures, 3, PART_COUNT).map((part, partIndex) =>
    channelAttention(part, `TFA.pooling_func.conv1d3x${kernel}.${partIndex}`, kernel),
  );
  return multiply(concat(attention, 3), add(averagePool(partFeatures, pooling), maxPool(partFeatures, pooling)));
}

/** Each stage has two convolutions. They have `channelCount` channels, and convolve `stripCount` strips separately. */
type Stages = readonly (readonly [channelCount: number, stripCount: number])[];

/** OpenGait's configurations: for CASIA-B, and for OU-MVLP and GREW. */
export const GAITPART_STAGES = {
  base: [
    [32, 1],
    [64, 4],
    [128, 8],
  ],
  large: [
    [32, 1],
    [64, 1],
    [128, 8],
    [256, 8],
  ],
} as const;

const POOLED_STAGE_COUNT = 2;

/** GaitPart (Fan et al., CVPR 2020): a separate short-range temporal model for each body part. */
export function buildGaitPart(clips: Node, stages: Stages): Graph {
  const features = stages.reduce((stageInput, [channelCount, stripCount], stage) => {
    // OpenGait's layer indices also count the activation and pooling layers.
    const layerIndex = 4 * stage + Math.min(stage, POOLED_STAGE_COUNT);
    const hidden = focalConv(stageInput, layerIndex, channelCount, { stripCount, kernel: stage === 0 ? 5 : 3 });
    const stageOutput = focalConv(hidden, layerIndex + 2, channelCount, { stripCount });
    return stage < POOLED_STAGE_COUNT ? spatialMaxPool(stageOutput) : stageOutput;
  }, clips);

  const partFeatures = horizontalPool(features, PART_COUNT);
  const motionFeatures = temporalMaxPool(add(microMotionBlock(partFeatures, 1), microMotionBlock(partFeatures, 3)));
  return { embeddings: partLinear(motionFeatures, "Head.fc_bin", channelsOf(features)), features };
}
