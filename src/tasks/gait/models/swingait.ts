import { mapValues } from "../../../core/collections.js";
import { range } from "../../../core/math.js";
import type { Graph, Node } from "../../../graph/graph.js";
import {
  add,
  channelsOf,
  concat,
  conv,
  dropPath,
  gelu,
  layerNorm,
  linear,
  resize,
  slice,
  windowAttention,
} from "../../../graph/layers.js";
import { bnNeckHead, horizontalPool, OPENGAIT_INIT, temporalMaxPool } from "./layers.js";
import { buildFramewiseStage, buildPseudo3dStages, type StageDepths } from "./resnet.js";

const TRANSFORMER_INIT = { init: { normal: 0.02 } };
const WINDOW_SIZE = [3, 3, 5];
const PATCH_SIZE = [1, 2, 2];
const HEAD_DIM = 16;
/** The stochastic depth rate of the last block. It increases linearly from 0 at the first block. */
const MAX_DROP_PATH_RATE = 0.1;
const PART_COUNT = 15;

function swinBlock(x: Node, key: string, shifted: boolean, dropPathRate: number): Node {
  const channelCount = channelsOf(x);
  const attentionOptions = { heads: channelCount / HEAD_DIM, window: WINDOW_SIZE, shifted, ...TRANSFORMER_INIT };
  const attention = windowAttention(layerNorm(x, `${key}.norm1`), `${key}.attn`, attentionOptions);
  const y = add(x, dropPath(attention, `${key}.attn`, dropPathRate));
  const hidden = gelu(linear(layerNorm(y, `${key}.norm2`), `${key}.mlp.fc1`, 4 * channelCount, TRANSFORMER_INIT));
  const mlpOutput = linear(hidden, `${key}.mlp.fc2`, channelCount, TRANSFORMER_INIT);
  return add(y, dropPath(mlpOutput, `${key}.mlp`, dropPathRate));
}

/** Builds a two-stage video Swin transformer, with 256 and 512 channels. */
function buildTransformer(features: Node, key: string, [firstDepth, secondDepth]: StageDepths): Node {
  function buildStage(stageInput: Node, stageKey: string, depth: number, blockOffset: number): Node {
    return range(depth).reduce((x, block) => {
      const dropPathRate = (MAX_DROP_PATH_RATE * (blockOffset + block)) / (firstDepth + secondDepth - 1);
      return swinBlock(x, `${stageKey}.blocks.${block}`, block % 2 === 1, dropPathRate);
    }, stageInput);
  }

  const patchOptions = { kernel: PATCH_SIZE, stride: PATCH_SIZE, padding: 0, init: OPENGAIT_INIT.init };
  let x = conv(features, `${key}.patch_embed.proj`, 256, patchOptions);
  x = buildStage(layerNorm(x, `${key}.patch_embed.norm`), `${key}.layers.0`, firstDepth, 0);
  x = layerNorm(x, `${key}.layers.0.downsample.0`);
  x = linear(x, `${key}.layers.0.downsample.1`, 512, { bias: false, ...TRANSFORMER_INIT });
  return layerNorm(buildStage(x, `${key}.layers.1`, secondDepth, firstDepth), `${key}.norm`);
}

/** SwinGait (Fan et al., arXiv 2303.03301): two DeepGaitV2 stages followed by two Swin transformer stages. */
export function buildSwinGait(clips: Node, classCount: number, depths: StageDepths): Graph {
  const convFeatures = buildPseudo3dStages(buildFramewiseStage(clips, 64, depths), depths.slice(0, 2));
  const features = buildTransformer(resize(convFeatures, [30, 20], "bilinear", true), "transformer", depths.slice(2));
  const partFeatures = horizontalPool(temporalMaxPool(features), PART_COUNT);
  // The head has 16 parts so that it can be initialized from DeepGaitV2's weights. The 16th part is padding.
  const paddedFeatures = concat([partFeatures, slice(partFeatures, 2, PART_COUNT - 1)], 2);
  return {
    ...mapValues(bnNeckHead(paddedFeatures, classCount), (output) => slice(output, 2, 0, PART_COUNT)),
    features,
  };
}
