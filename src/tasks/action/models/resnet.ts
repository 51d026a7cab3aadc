import type { Graph, Node } from "../../../graph/graph.js";
import { channelsOf, conv, maxPool, relu } from "../../../graph/layers.js";
import { basicBlock, buildResnetStages, convNorm, getSequentialKeys } from "../../../models/resnet.js";
import { buildClipHead } from "./head.js";

const identityTemporalConv = (x: Node, key: string): Node =>
  conv(x, `${key}.temporal`, channelsOf(x), { kernel: [3, 1, 1], bias: false, init: { identity: true } });

/** Builds a per-frame ResNet whose temporal convolutions are initialized to the identity, to preserve image weights. */
export function buildInflatedResnet(clips: Node, classCount: number, depth: 18 | 50): Graph {
  return buildClipHead(buildResnetStages(clips, depth, identityTemporalConv).slice(1), classCount);
}

const TEMPORAL_KERNEL = [3, 1, 1];
const TEMPORAL_STRIDE = [2, 1, 1];

function temporalConvNormRelu(x: Node, key: string, stride = [1, 1, 1]): Node {
  return relu(convNorm(x, getSequentialKeys(`${key}.temporal`), channelsOf(x), { kernel: TEMPORAL_KERNEL, stride }));
}

const temporalMaxPool = (x: Node): Node =>
  maxPool(x, { kernel: TEMPORAL_KERNEL, stride: TEMPORAL_STRIDE, padding: [1, 0, 0] });

/**
 * Builds EdgeNet, a residual network whose kernels are either spatial or temporal, so that all run as 2D operators.
 * Its stages have I3D's strides. `width` is the channel count of the first convolution, and each block doubles it.
 */
export function buildEdgeNet(clips: Node, classCount: number, width: number): Graph {
  const residualBlock = (x: Node, blockNumber: number): Node =>
    basicBlock(x, `layer${blockNumber}`, width << blockNumber, {
      stride: 2,
      framewise: true,
      insert: temporalConvNormRelu,
    });
  // The first temporal convolution comes directly after conv1, while small motions are still resolved. With no ReLU
  // between them, the two act as one 3D convolution.
  const stem = conv(clips, "conv1", width, { kernel: 3, stride: 2, framewise: true, bias: false });
  const stage2 = residualBlock(residualBlock(temporalConvNormRelu(stem, "conv1", TEMPORAL_STRIDE), 1), 2);
  const stage3 = residualBlock(temporalMaxPool(stage2), 3);
  return buildClipHead([stage2, stage3, residualBlock(temporalMaxPool(stage3), 4)], classCount);
}
