import { range } from "../../../core/math.js";
import type { Graph, Node } from "../../../graph/graph.js";
import { add, batchNorm, channelsOf, conv, extentOf, maxPool, relu, resize } from "../../../graph/layers.js";
import { heatmapHead, heatmapOutputs } from "./head.js";

export interface HourglassConfig {
  readonly stackCount: number;
  readonly channelCount: number;
  /** The number of blocks in each unit, which is one position in an hourglass. */
  readonly blocksPerUnit: number;
}

/** The layers in which PyraNet differs from the standard stacked hourglass. */
interface HourglassVariant {
  block(x: Node, key: string, channelCount: number, precedesUpsampling?: boolean): Node;
  /** The layers between an hourglass and its head. `unit` applies a sequence of blocks. */
  neck(x: Node, key: string, unit: (x: Node, key: string) => Node): Node;
}

export const normRelu = (x: Node, key: string): Node => relu(batchNorm(x, key));

/** A pre-activation bottleneck block. With `hasProjection`, the shortcut is a 1×1 convolution. */
export function residualBlock(
  x: Node,
  key: string,
  channelCount: number,
  hasProjection = channelsOf(x) !== channelCount,
): Node {
  let y = conv(normRelu(x, `${key}.bn1`), `${key}.conv1`, channelCount / 2);
  y = conv(normRelu(y, `${key}.bn2`), `${key}.conv2`, channelCount / 2, { kernel: 3 });
  y = conv(normRelu(y, `${key}.bn3`), `${key}.conv3`, channelCount);
  return add(y, hasProjection ? conv(x, `${key}.downsample.0`, channelCount) : x);
}

const STANDARD_VARIANT: HourglassVariant = {
  block: (x, key, channelCount) => residualBlock(x, key, channelCount),
  neck: (x, key, buildUnit) => buildUnit(x, key),
};

/** Builds a stacked hourglass (Newell, Yang and Deng, ECCV 2016) with the weight keys of the FPD code and pytorch-pose. */
export function buildStackedHourglass(
  image: Node,
  jointCount: number,
  { stackCount, channelCount, blocksPerUnit }: HourglassConfig,
  variant = STANDARD_VARIANT,
): Graph {
  const buildResidualUnit = (x: Node, key: string, precedesUpsampling = false): Node =>
    range(blocksPerUnit).reduce((y, i) => variant.block(y, `${key}.${i}`, channelCount, precedesUpsampling), x);

  function hourglass(x: Node, key: string, depth: number): Node {
    const downsampled = buildResidualUnit(maxPool(x), `${key}.${depth}.1`);
    const inner = depth > 0 ? hourglass(downsampled, key, depth - 1) : buildResidualUnit(downsampled, `${key}.0.3`);
    const upsampled = resize(buildResidualUnit(inner, `${key}.${depth}.2`, true), extentOf(x));
    return add(upsampled, buildResidualUnit(x, `${key}.${depth}.0`));
  }

  let x = normRelu(conv(image, "conv1", channelCount / 4, { kernel: 7, stride: 2 }), "bn1");
  x = maxPool(variant.block(x, "layer1.0", channelCount / 2));
  x = variant.block(variant.block(x, "layer2.0", channelCount), "layer3.0", channelCount);

  const stages = range(stackCount).map((stack) => {
    const neck = variant.neck(hourglass(x, `hg.${stack}.hg`, 3), `res.${stack}`, buildResidualUnit);
    const features = normRelu(conv(neck, `fc.${stack}.0`, channelCount), `fc.${stack}.1`);
    const heatmaps = heatmapHead(features, `score.${stack}`, jointCount);
    x = add(x, conv(features, `fc_.${stack}`, channelCount), conv(heatmaps, `score_.${stack}`, channelCount));
    return { features, heatmaps };
  });
  return heatmapOutputs(stages);
}
