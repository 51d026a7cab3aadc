// Models of the keypoint stream. Their input is [B, features, T, 1, V], where V is the joint count.

import { range } from "../../../core/math.js";
import type { Graph, Node } from "../../../graph/graph.js";
import {
  aggregateJoints,
  averagePool,
  batchNorm,
  channelsOf,
  concat,
  conv,
  dropout,
  extentOf,
  maxPool,
  relu,
  shiftFrames,
  slice,
} from "../../../graph/layers.js";
import { addShortcut, convNorm, getSequentialKeys } from "../../../models/resnet.js";
import { computeParentJoints } from "../../../runtime/action/keypoints.js";
import type { Skeleton } from "../../../runtime/pose/skeleton.js";
import { buildClipHead } from "./head.js";

const TEMPORAL_KERNEL = [3, 1, 1];

/** Builds a residual network over time, whose first layer reads all joints of a frame and has `width` channels. */
export function buildTcn(clips: Node, classCount: number, width: number): Graph {
  const frameKernel = { kernel: extentOf(clips).with(0, 1), padding: 0 };
  let x = dropout(relu(convNorm(clips, getSequentialKeys("stem"), width, frameKernel)), "stem", 0.1);
  const stages = [1, 1.5, 2].map((widthFactor, index) => {
    const key = `layer${index + 1}`;
    const channelCount = Math.round(widthFactor * width);
    const stride = [index === 0 ? 1 : 2, 1, 1];
    let y = relu(convNorm(x, getSequentialKeys(`${key}.conv1`), channelCount, { kernel: TEMPORAL_KERNEL, stride }));
    y = convNorm(y, getSequentialKeys(`${key}.conv2`), channelCount, { kernel: TEMPORAL_KERNEL });
    x = addShortcut(x, y, key, { stride });
    return x;
  });
  return buildClipHead(stages, classCount);
}

/** ST-GCN's partition, [3, V, V]: each joint receives itself, the mean of its children, and its parent. */
function buildAdjacency(skeleton: Skeleton): number[][][] {
  const parents = computeParentJoints(skeleton);
  const joints = range(parents.length);
  const countChildren = (joint: number): number => parents.filter((parent) => parent === joint).length;
  const partitions: ((source: number, target: number) => number)[] = [
    (source, target) => Number(source === target),
    (source, target) => (parents[source] === target ? 1 / countChildren(target) : 0),
    (source, target) => Number(parents[target] === source),
  ];
  return partitions.map((getWeight) => joints.map((source) => joints.map((target) => getWeight(source, target))));
}

function graphConv(x: Node, key: string, channelCount: number, adjacency: number[][][]): Node {
  const messages = conv(x, `${key}.conv`, adjacency.length * channelCount, { bias: false });
  return addShortcut(x, batchNorm(aggregateJoints(messages, `${key}.A`, adjacency), `${key}.bn`), key);
}

const DILATIONS = [1, 2, 3, 4];
/** The dilated convolutions, a max pool and a 1×1 convolution. */
const BRANCH_COUNT = DILATIONS.length + 2;

/** ST-GCN++'s multi-branch temporal convolution. One 1×1 convolution computes the inputs of all temporal branches. */
function multiScaleTemporalConv(x: Node, key: string, stride: number[]): Node {
  const branchWidth = Math.floor(channelsOf(x) / BRANCH_COUNT);
  const reduced = relu(convNorm(x, getSequentialKeys(`${key}.reduce`), (BRANCH_COUNT - 1) * branchWidth));
  const getBranchInput = (index: number): Node => slice(reduced, 1, index * branchWidth, (index + 1) * branchWidth);
  const dilatedBranches = DILATIONS.map((dilation, index) => {
    const y = getBranchInput(index);
    // A dilated convolution of kernel size 3 equals a 1×1 convolution of three shifted copies.
    const taps = concat([y, shiftFrames(y, dilation), shiftFrames(y, -dilation)], 1);
    return conv(taps, `${key}.dilated${dilation}`, branchWidth, { stride, bias: false });
  });
  const pooled = maxPool(getBranchInput(DILATIONS.length), { kernel: TEMPORAL_KERNEL, stride, padding: [1, 0, 0] });
  const pointwise = conv(x, `${key}.pointwise`, channelsOf(x) - channelsOf(reduced), { stride, bias: false });
  const merged = relu(batchNorm(concat([...dilatedBranches, pooled, pointwise], 1), `${key}.merge`));
  return convNorm(merged, getSequentialKeys(`${key}.transform`), channelsOf(x));
}

/** The fewest channels that give each temporal branch one. */
export const MIN_STGCN_WIDTH = BRANCH_COUNT;
const STGCN_BLOCK_COUNTS = [4, 3, 3];

/** Builds ST-GCN++ (Duan et al., ACM MM 2022). Its outputs are averaged over the joints, to match other streams'. */
export function buildStgcnPlusPlus(clips: Node, classCount: number, width: number, skeleton: Skeleton): Graph {
  const adjacency = buildAdjacency(skeleton);
  let x = batchNorm(clips, "data_bn");
  const stages = STGCN_BLOCK_COUNTS.map((blockCount, stageIndex) => {
    for (const blockIndex of range(blockCount)) {
      const key = `layer${stageIndex + 1}.${blockIndex}`;
      const stride = [stageIndex > 0 && blockIndex === 0 ? 2 : 1, 1, 1];
      const y = multiScaleTemporalConv(
        graphConv(x, `${key}.gcn`, width << stageIndex, adjacency),
        `${key}.tcn`,
        stride,
      );
      const isFirstBlock = stageIndex === 0 && blockIndex === 0;
      x = isFirstBlock ? relu(y) : addShortcut(x, y, key, { stride });
    }
    return averagePool(x, { kernel: extentOf(x).with(0, 1) });
  });
  return buildClipHead(stages, classCount);
}
