import { range } from "../core/math.js";
import type { Node } from "../graph/graph.js";
import { add, channelsOf, relu6 } from "../graph/layers.js";
import { convNorm } from "./resnet.js";

/** The stages after the first. The classifier's last stage, of 320 channels, is omitted: it adds a third more weights. */
const STAGES = [
  { channelCount: 24, blockCount: 2, stride: 2 },
  { channelCount: 32, blockCount: 3, stride: 2 },
  { channelCount: 64, blockCount: 4, stride: 2 },
  { channelCount: 96, blockCount: 3, stride: 1 },
  { channelCount: 160, blockCount: 3, stride: 2 },
];
const EXPANSION_RATIO = 6;

/** Transforms the input of a residual branch, and keeps its shape. The shortcut bypasses it. */
type BranchMixer = (x: Node) => Node;

const isClip = ({ shape }: Node): boolean => shape.length === 5;

/** A 1×1 convolution and batch norm, whose weight has the same shape for images and clips. */
function pointwiseConv(x: Node, keys: [string, string], channelCount: number): Node {
  return convNorm(x, keys, channelCount, { framewise: isClip(x) });
}

function depthwiseConv(x: Node, keys: [string, string], stride = 1): Node {
  return relu6(convNorm(x, keys, channelsOf(x), { kernel: 3, stride, groups: channelsOf(x), framewise: isClip(x) }));
}

function invertedResidual(x: Node, key: string, channelCount: number, stride: number, mixBranch: BranchMixer): Node {
  const hasShortcut = stride === 1 && channelCount === channelsOf(x);
  let y = relu6(
    pointwiseConv(hasShortcut ? mixBranch(x) : x, [`${key}.conv_pw`, `${key}.bn1`], EXPANSION_RATIO * channelsOf(x)),
  );
  y = depthwiseConv(y, [`${key}.conv_dw`, `${key}.bn2`], stride);
  y = pointwiseConv(y, [`${key}.conv_pwl`, `${key}.bn3`], channelCount);
  return hasShortcut ? add(y, x) : y;
}

/** Builds MobileNetV2 (Sandler et al., CVPR 2018) with timm's weight keys, and returns the output of each of `STAGES`. */
export function buildMobileNetStages(image: Node, mixBranch: BranchMixer = (x) => x): Node[] {
  let x = relu6(convNorm(image, ["conv_stem", "bn1"], 32, { kernel: 3, stride: 2, framewise: isClip(image) }));
  x = depthwiseConv(x, ["blocks.0.0.conv_dw", "blocks.0.0.bn1"]);
  x = pointwiseConv(x, ["blocks.0.0.conv_pw", "blocks.0.0.bn2"], 16);
  return STAGES.map(({ channelCount, blockCount, stride }, stageIndex) => {
    for (const i of range(blockCount)) {
      x = invertedResidual(x, `blocks.${stageIndex + 1}.${i}`, channelCount, i === 0 ? stride : 1, mixBranch);
    }
    return x;
  });
}

/** Builds the layers between the last of `STAGES` and the classifier, which output 1,280 channels. */
export function buildMobileNetTop(lastStage: Node): Node {
  return relu6(
    pointwiseConv(
      invertedResidual(lastStage, "blocks.6.0", 320, 1, (x) => x),
      ["conv_head", "bn2"],
      1280,
    ),
  );
}
