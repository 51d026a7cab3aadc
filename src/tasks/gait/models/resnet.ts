// The ResNet-based architectures: GaitBase, DeepGaitV2 and SkeletonGait++. `width` is the first stage's channel count.

import { range } from "../../../core/math.js";
import type { Graph, Node } from "../../../graph/graph.js";
import { add, channelsOf, concat, multiply, relu, sigmoid, slice, split, subtract } from "../../../graph/layers.js";
import { addShortcut, basicBlock, convNorm, getSequentialKeys } from "../../../models/resnet.js";
import { biasFreeConv, CHANNEL_AXIS, FRAMEWISE, getFramewiseKey, OPENGAIT_INIT, partHead } from "./layers.js";

/** The number of blocks in each stage. */
export type StageDepths = readonly number[];

/** The spatial strides of the four residual stages. Each stage has twice the channels of the previous one. */
const STAGE_STRIDES = [1, 2, 2, 1];

/** GaitBase (Fan et al., CVPR 2023): a ResNet-9 applied to each frame. */
export function buildGaitBase(clips: Node, classCount: number, width: number): Graph {
  const key = getFramewiseKey("Backbone");
  const stem = relu(convNorm(clips, [`${key}.conv1.conv`, `${key}.bn1`], width, { ...FRAMEWISE, kernel: 3 }));
  const features = STAGE_STRIDES.reduce(
    (x, stride, stage) => basicBlock(x, `${key}.layer${stage + 1}.0`, width << stage, { ...FRAMEWISE, stride }),
    stem,
  );
  return partHead(features, classCount);
}

function framewiseConvNorm(x: Node, key: string, channelCount: number, stride = 1): Node {
  return convNorm(x, getSequentialKeys(getFramewiseKey(key)), channelCount, { ...FRAMEWISE, kernel: 3, stride });
}

/** A residual block with a residual temporal convolution between its two spatial convolutions. */
function pseudo3dBlock(x: Node, key: string, channelCount: number, stride: number): Node {
  const spatial = relu(framewiseConvNorm(x, `${key}.conv1`, channelCount, stride));
  const temporal = convNorm(spatial, [`${key}.shortcut3d`, `${key}.sbn`], channelCount, {
    ...OPENGAIT_INIT,
    kernel: [3, 1, 1],
  });
  const residual = framewiseConvNorm(relu(add(spatial, temporal)), `${key}.conv2`, channelCount);
  return addShortcut(x, residual, key, { ...OPENGAIT_INIT, stride: [1, stride, stride] });
}

/** Builds DeepGaitV2's stem and first stage, which process each frame independently. */
export function buildFramewiseStage(clips: Node, width: number, [blockCount]: StageDepths, keyPrefix = ""): Node {
  const stem = relu(framewiseConvNorm(clips, `${keyPrefix}layer0`, width));
  const stageKey = getFramewiseKey(`${keyPrefix}layer1`);
  return range(blockCount).reduce((x, block) => basicBlock(x, `${stageKey}.${block}`, width, FRAMEWISE), stem);
}

/** Builds a pseudo-3D stage for each entry of `depths` after the first. */
export function buildPseudo3dStages(firstStageOutput: Node, depths: StageDepths): Node {
  let x = firstStageOutput;
  for (let stage = 1; stage < depths.length; stage++) {
    const channelCount = channelsOf(firstStageOutput) << stage;
    for (const block of range(depths[stage])) {
      x = pseudo3dBlock(x, `layer${stage + 1}.${block}`, channelCount, block === 0 ? STAGE_STRIDES[stage] : 1);
    }
  }
  return x;
}

/** DeepGaitV2 (Fan et al., arXiv 2303.03301), in its pseudo-3D variant. */
export function buildDeepGaitV2(clips: Node, classCount: number, width: number, depths: StageDepths): Graph {
  return partHead(buildPseudo3dStages(buildFramewiseStage(clips, width, depths), depths), classCount);
}

/** An attention-weighted mean of the two branches. A two-way softmax equals the sigmoid of the scores' difference. */
function attentionFusion(silhouette: Node, skeleton: Node, key: string): Node {
  const concatenated = concat([silhouette, skeleton], CHANNEL_AXIS);
  const hiddenChannelCount = Math.max(1, channelsOf(silhouette) >> 4);
  let hidden = relu(convNorm(concatenated, [`${key}.0`, `${key}.1`], hiddenChannelCount, FRAMEWISE));
  hidden = relu(convNorm(hidden, [`${key}.3`, `${key}.4`], hiddenChannelCount, { ...FRAMEWISE, kernel: 3 }));
  const scores = biasFreeConv(hidden, `${key}.6`, channelsOf(concatenated), FRAMEWISE);
  const [silhouetteScores, skeletonScores] = split(scores, CHANNEL_AXIS, 2);
  const silhouetteWeight = sigmoid(subtract(silhouetteScores, skeletonScores));
  return add(skeleton, multiply(silhouetteWeight, subtract(silhouette, skeleton)));
}

/** SkeletonGait++ (Fan et al., AAAI 2024). Its input channels are the limb map, the joint map and the silhouette. */
export function buildSkeletonGait(clips: Node, classCount: number, width: number, depths: StageDepths): Graph {
  const skeleton = buildFramewiseStage(slice(clips, CHANNEL_AXIS, 0, 2), width, depths, "map_");
  const silhouette = buildFramewiseStage(slice(clips, CHANNEL_AXIS, 2), width, depths, "sil_");
  const fused = attentionFusion(silhouette, skeleton, getFramewiseKey("fusion.conv"));
  return partHead(buildPseudo3dStages(fused, depths), classCount);
}
