import type { Graph, Node } from "../../../graph/graph.js";
import { add, concat, leakyRelu, maxPool, partLinear } from "../../../graph/layers.js";
import { biasFreeConv, getFramewiseKey, horizontalPool, spatialMaxPool, temporalMaxPool } from "./layers.js";

/** The number of strips at each level of horizontal pyramid pooling. */
export const PYRAMID_PART_COUNTS = [16, 8, 4, 2, 1];

function doubleConv(x: Node, key: string, channelCount: number, { framewise = false, kernel = 3 } = {}): Node {
  const hidden = leakyRelu(biasFreeConv(x, `${key}.0.conv`, channelCount, { framewise, kernel }));
  return leakyRelu(biasFreeConv(hidden, `${key}.2.conv`, channelCount, { framewise, kernel: 3 }));
}

/**
 * GaitSet (Chao et al., AAAI 2019): a frame-level branch, and a global branch over each stage's set pooling. `width` is
 * the first stage's channel count: 32 for CASIA-B, and 64 for OU-MVLP and GREW.
 */
export function buildGaitSet(clips: Node, width: number, embeddingDim: number): Graph {
  const buildFramewiseBlock = (x: Node, stage: number, kernel = 3): Node =>
    doubleConv(x, getFramewiseKey(`set_block${stage + 1}`), width << stage, { framewise: true, kernel });
  const stage1 = spatialMaxPool(buildFramewiseBlock(clips, 0, 5));
  const stage2 = spatialMaxPool(buildFramewiseBlock(stage1, 1));
  const features = buildFramewiseBlock(stage2, 2);

  const [pooled1, pooled2, pooled3] = [stage1, stage2, features].map(temporalMaxPool);
  const global2 = add(maxPool(doubleConv(pooled1, "gl_block2", 2 * width)), pooled2);
  const global3 = add(doubleConv(global2, "gl_block3", 4 * width), pooled3);
  const partFeatures = [pooled3, global3].flatMap((branch) =>
    PYRAMID_PART_COUNTS.map((partCount) => horizontalPool(branch, partCount)),
  );
  return { embeddings: partLinear(concat(partFeatures, 2), "Head.fc_bin", embeddingDim), features };
}
