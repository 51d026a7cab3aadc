import { range } from "../../../core/math.js";
import type { Graph, Node } from "../../../graph/graph.js";
import { add, channelsOf, extentOf, relu, resize } from "../../../graph/layers.js";
import { basicBlock, bottleneckBlock, convNorm, getSequentialKeys } from "../../../models/resnet.js";
import { heatmapHead, heatmapOutputs } from "./head.js";

const init = { normal: 0.001 };
const DOWNSAMPLE_OPTIONS = { kernel: 3, stride: 2, init };
const MODULE_COUNT_BY_STAGE = { 2: 1, 3: 4, 4: 3 };
const BLOCKS_PER_BRANCH = 4;

function repeatBlock(block: typeof basicBlock, x: Node, key: string, width: number): Node {
  return range(BLOCKS_PER_BRANCH).reduce((y, i) => block(y, `${key}.${i}`, width, { init }), x);
}

/** Converts `x` to the resolution and width of `target`, whose branch index is `branchOffset` higher than that of `x`. */
function fuseLayer(x: Node, key: string, target: Node, branchOffset: number): Node {
  if (branchOffset === 0) return x;
  if (branchOffset < 0) {
    return resize(convNorm(x, getSequentialKeys(key), channelsOf(target), { init }), extentOf(target));
  }
  const downsampled = range(branchOffset - 1).reduce(
    (y, step) => relu(convNorm(y, getSequentialKeys(`${key}.${step}`), channelsOf(y), DOWNSAMPLE_OPTIONS)),
    x,
  );
  return convNorm(downsampled, getSequentialKeys(`${key}.${branchOffset - 1}`), channelsOf(target), DOWNSAMPLE_OPTIONS);
}

/** Applies residual blocks to each branch, then fuses all the branches into each one. */
function highResolutionModule(inputs: readonly Node[], key: string): Node[] {
  const branches = inputs.map((x, i) => repeatBlock(basicBlock, x, `${key}.branches.${i}`, channelsOf(x)));
  return branches.map((target, i) =>
    relu(add(...branches.map((x, j) => fuseLayer(x, `${key}.fuse_layers.${i}.${j}`, target, i - j)))),
  );
}

/** Builds HRNet (Sun et al., CVPR 2019). Branch i has `width` · 2^i channels. */
export function buildHrnet(image: Node, jointCount: number, width: number): Graph {
  let stem = relu(convNorm(image, ["conv1", "bn1"], 64, DOWNSAMPLE_OPTIONS));
  stem = relu(convNorm(stem, ["conv2", "bn2"], 64, DOWNSAMPLE_OPTIONS));
  stem = repeatBlock(bottleneckBlock, stem, "layer1", 64);

  let branches = [relu(convNorm(stem, getSequentialKeys("transition1.0"), width, { kernel: 3, init }))];
  for (const [stage, moduleCount] of Object.entries(MODULE_COUNT_BY_STAGE)) {
    const branchIndex = branches.length;
    const transitionInput = branchIndex === 1 ? stem : branches[branchIndex - 1];
    const transitionKeys = getSequentialKeys(`transition${branchIndex}.${branchIndex}.0`);
    branches.push(relu(convNorm(transitionInput, transitionKeys, width << branchIndex, DOWNSAMPLE_OPTIONS)));
    for (const moduleIndex of range(moduleCount)) {
      branches = highResolutionModule(branches, `stage${stage}.${moduleIndex}`);
    }
  }
  const [features] = branches;
  return heatmapOutputs([{ features, heatmaps: heatmapHead(features, "final_layer", jointCount) }]);
}
