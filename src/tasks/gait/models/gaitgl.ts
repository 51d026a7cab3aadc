import type { Graph, Node } from "../../../graph/graph.js";
import {
  add,
  batchNorm,
  channelsOf,
  concat,
  leakyRelu,
  partLinear,
  powerMean,
  repeatFrames,
  split,
} from "../../../graph/layers.js";
import {
  biasFreeConv,
  bnNeckClassifier,
  HEIGHT_AXIS,
  OPENGAIT_INIT,
  reshapeToStrips,
  spatialMaxPool,
  temporalMaxPool,
} from "./layers.js";

/** Local temporal aggregation merges every three consecutive frames into one. */
const TEMPORAL_AGGREGATION = { kernel: [3, 1, 1], stride: [3, 1, 1], padding: 0 };

function conv3d(x: Node, key: string, channelCount: number): Node {
  return biasFreeConv(x, `${key}.conv3d`, channelCount, { kernel: 3 });
}

/** GLConv: returns a global convolution of the full frames, and a local one of each of `stripCount` horizontal strips. */
function globalLocalConv(x: Node, key: string, channelCount: number, stripCount: number): Node[] {
  const localStrips = split(x, HEIGHT_AXIS, stripCount).map((strip) =>
    conv3d(strip, `${key}.local_conv3d`, channelCount),
  );
  return [conv3d(x, `${key}.global_conv3d`, channelCount), concat(localStrips, HEIGHT_AXIS)].map(leakyRelu);
}

/** OpenGait's configurations: for CASIA-B, and for OU-MVLP and GREW. `depth` is the number of layers in each stage. */
export const GAITGL_CONFIGS = {
  base: { depth: 1, stripCount: 8, featureChannelCount: 128 },
  large: { depth: 2, stripCount: 2, featureChannelCount: 256 },
};

/** GaitGL (Lin, Zhang and Yu, ICCV 2021). With `hasBnNeck`, GaitBase's classifier replaces the paper's. */
export function buildGaitGl(
  clips: Node,
  classCount: number,
  { depth, stripCount, featureChannelCount }: (typeof GAITGL_CONFIGS)["base"],
  hasBnNeck = false,
): Graph {
  /** Returns the two branches of the stage's last layer. */
  function buildStage(x: Node, key: string, channelCount: number): Node[] {
    if (depth === 1) return globalLocalConv(x, key, channelCount, stripCount);
    const hidden = add(...globalLocalConv(x, `${key}.0`, channelCount, stripCount));
    return globalLocalConv(hidden, `${key}.1`, channelCount, stripCount);
  }

  let x = repeatFrames(clips, 3);
  for (let layer = 0; layer < depth; layer++) x = leakyRelu(conv3d(x, `conv3d.${2 * layer}`, 32));
  x = leakyRelu(biasFreeConv(x, "LTA.0.conv3d", 32, TEMPORAL_AGGREGATION));
  x = spatialMaxPool(add(...buildStage(x, "GLConvA0", 64)));
  x = add(...buildStage(x, "GLConvA1", 128));
  const features = concat(buildStage(x, "GLConvB2", featureChannelCount), HEIGHT_AXIS);

  const partFeatures = powerMean(reshapeToStrips(temporalMaxPool(features), 64), "HPP.p", 6.5);
  const projected = partLinear(partFeatures, "Head0.fc_bin", channelsOf(features));
  if (hasBnNeck) return { embeddings: projected, logits: bnNeckClassifier(projected, classCount), features };
  const embeddings = batchNorm(projected, "Bn", { init: OPENGAIT_INIT.normInit });
  return { embeddings, logits: partLinear(embeddings, "Head1.fc_bin", classCount), features };
}
