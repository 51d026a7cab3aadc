import type { Graph, Node } from "../../../graph/graph.js";
import { batchNorm, concat, conv, maxPool, relu } from "../../../graph/layers.js";
import { buildClipHead } from "./head.js";

/** The output channel counts of the convolutions b0, b1a, b1b, b2a, b2b and b3b of each Inception block. */
const INCEPTION_CHANNELS = {
  Mixed_3b: [64, 96, 128, 16, 32, 32],
  Mixed_3c: [128, 128, 192, 32, 96, 64],
  Mixed_4b: [192, 96, 208, 16, 48, 64],
  Mixed_4c: [160, 112, 224, 24, 64, 64],
  Mixed_4d: [128, 128, 256, 24, 64, 64],
  Mixed_4e: [112, 144, 288, 32, 64, 64],
  Mixed_4f: [256, 160, 320, 32, 128, 128],
  Mixed_5b: [256, 160, 320, 32, 128, 128],
  Mixed_5c: [384, 192, 384, 48, 128, 128],
};

/** The units that can have 3D kernels, in order from the input. */
export const TEMPORAL_UNITS = ["Conv3d_1a_7x7", "Conv3d_2c_3x3", ...Object.keys(INCEPTION_CHANNELS)];
/** The output channel count of the first convolution in the published model. */
export const FULL_WIDTH = 64;

interface I3dConfig {
  /** The `TEMPORAL_UNITS` that have 3D kernels. The others have a temporal kernel size of 1, with the same strides. */
  readonly temporalUnits: readonly string[];
  /** The output channel count of the first convolution. All other layers are scaled proportionally. */
  readonly width: number;
}

const maxPoolSame = (x: Node, kernel: number[] | number, stride: number[] | number): Node =>
  maxPool(x, { kernel, stride, padding: "same" });

/** Builds I3D, the inflated Inception of Carreira and Zisserman (CVPR 2017), with pytorch-i3d's weight keys. */
export function buildI3d(clips: Node, classCount: number, { temporalUnits, width }: I3dConfig): Graph {
  const getKernelSize = (name: string, size: number): number[] => [temporalUnits.includes(name) ? size : 1, size, size];
  // Narrow models train for few steps, in which running statistics would not converge at the published momentum.
  const normOptions = { epsilon: 1e-3, momentum: width < FULL_WIDTH ? 0.1 : 0.01 };

  function convNormRelu(x: Node, key: string, channels: number, kernel = [1, 1, 1], stride = [1, 1, 1]): Node {
    const scaledChannels = 4 * Math.ceil((channels * width) / FULL_WIDTH / 4);
    const y = conv(x, `${key}.conv3d`, scaledChannels, { kernel, stride, padding: "same", bias: false });
    return relu(batchNorm(y, `${key}.bn`, normOptions));
  }

  function inceptionBlock(x: Node, [name, [b0, b1a, b1b, b2a, b2b, b3b]]: [string, number[]]): Node {
    const kernel = getKernelSize(name, 3);
    const branches = [
      convNormRelu(x, `${name}.b0`, b0),
      convNormRelu(convNormRelu(x, `${name}.b1a`, b1a), `${name}.b1b`, b1b, kernel),
      convNormRelu(convNormRelu(x, `${name}.b2a`, b2a), `${name}.b2b`, b2b, kernel),
      convNormRelu(maxPoolSame(x, kernel, 1), `${name}.b3b`, b3b),
    ];
    return concat(branches, 1);
  }

  function buildStem(name: string): Node {
    if (temporalUnits.includes(name)) return convNormRelu(clips, name, 64, [7, 7, 7], [2, 2, 2]);
    // Dropping every second frame first lets the convolution run as a 2D convolution.
    return convNormRelu(maxPoolSame(clips, 1, [2, 1, 1]), name, 64, [1, 7, 7], [1, 2, 2]);
  }

  const buildStage = (x: Node, stageNumber: number): Node =>
    Object.entries(INCEPTION_CHANNELS)
      .filter(([name]) => name.startsWith(`Mixed_${stageNumber}`))
      .reduce(inceptionBlock, x);

  const stem = convNormRelu(maxPoolSame(buildStem("Conv3d_1a_7x7"), [1, 3, 3], [1, 2, 2]), "Conv3d_2b_1x1", 64);
  const stage2 = convNormRelu(stem, "Conv3d_2c_3x3", 192, getKernelSize("Conv3d_2c_3x3", 3));
  const stage3 = buildStage(maxPoolSame(stage2, [1, 3, 3], [1, 2, 2]), 3);
  const stage4 = buildStage(maxPoolSame(stage3, 3, 2), 4);
  const stage5 = buildStage(maxPoolSame(stage4, 2, 2), 5);
  return buildClipHead([stage3, stage4, stage5], classCount, 2);
}
