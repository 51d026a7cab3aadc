// lissom train pose --data PATH --model examples/tiny-model.ts
import type { PoseCard } from "lissom";
import {
  add,
  batchNorm,
  conv,
  dropout,
  extentOf,
  type Graph,
  heatmapHead,
  heatmapOutputs,
  input,
  type Node,
  relu,
  resize,
} from "lissom/engine";

function convBlock(x: Node, key: string, stride = 1): Node {
  return relu(batchNorm(conv(x, `${key}.conv`, 32, { kernel: 3, stride, bias: false }), `${key}.norm`));
}

/** Computes feature maps at strides 4 and 16, and sums them at stride 4. */
export default function buildTinyModel({ input: { height, width }, skeleton }: PoseCard): Graph {
  const fine = convBlock(convBlock(input(3, height, width), "stem", 2), "fine", 2);
  const coarse = convBlock(convBlock(convBlock(fine, "middle", 2), "coarse", 2), "context");
  const features = convBlock(add(fine, resize(dropout(coarse, "dropout", 0.1), extentOf(fine))), "merge");
  return heatmapOutputs([{ features, heatmaps: heatmapHead(features, "head", skeleton.joints.length) }]);
}
