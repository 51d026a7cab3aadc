import type { Initializer, Node } from "../graph/graph.js";
import { add, batchNorm, type ConvOptions, channelsOf, conv, maxPool, relu } from "../graph/layers.js";

interface ConvNormOptions extends ConvOptions {
  /** The initializer of the batch norm's scale. */
  readonly normInit?: Initializer;
}

type ConvNormKeys = readonly [convKey: string, normKey: string];

/** A convolution without bias, followed by batch norm. */
export function convNorm(x: Node, [convKey, normKey]: ConvNormKeys, channels: number, options?: ConvNormOptions): Node {
  return batchNorm(conv(x, convKey, channels, { bias: false, ...options }), normKey, { init: options?.normInit });
}

/** Returns the keys of the first two layers of the PyTorch `Sequential` at `key`. */
export function getSequentialKeys(key: string): [string, string] {
  return [`${key}.0`, `${key}.1`];
}

function getBlockLayerKeys(key: string, layerNumber: number): ConvNormKeys {
  return [`${key}.conv${layerNumber}`, `${key}.bn${layerNumber}`];
}

interface BlockOptions extends Pick<ConvNormOptions, "stride" | "init" | "normInit" | "framewise"> {
  /** Builds additional layers after the block's first convolution, batch norm and ReLU. */
  readonly insert?: (x: Node, key: string) => Node;
}

/** Returns ReLU(branch + x). If the branch changed the shape, `x` is first projected to that shape. */
export function addShortcut(x: Node, branch: Node, key: string, options?: BlockOptions): Node {
  const hasUnitStride = [options?.stride ?? 1].flat().every((stride) => stride === 1);
  const isIdentity = channelsOf(x) === channelsOf(branch) && hasUnitStride;
  const shortcut = isIdentity ? x : convNorm(x, getSequentialKeys(`${key}.downsample`), channelsOf(branch), options);
  return relu(add(branch, shortcut));
}

function buildFirstBlockLayer(x: Node, key: string, width: number, options: BlockOptions & ConvOptions): Node {
  const y = relu(convNorm(x, getBlockLayerKeys(key, 1), width, options));
  return options.insert?.(y, key) ?? y;
}

export function basicBlock(x: Node, key: string, width: number, options?: BlockOptions): Node {
  let y = buildFirstBlockLayer(x, key, width, { ...options, kernel: 3 });
  y = convNorm(y, getBlockLayerKeys(key, 2), width, { ...options, stride: 1, kernel: 3 });
  return addShortcut(x, y, key, options);
}

export function bottleneckBlock(x: Node, key: string, width: number, options?: BlockOptions): Node {
  let y = buildFirstBlockLayer(x, key, width, { ...options, stride: 1 });
  y = relu(convNorm(y, getBlockLayerKeys(key, 2), width, { ...options, kernel: 3 }));
  y = convNorm(y, getBlockLayerKeys(key, 3), 4 * width, { ...options, stride: 1 });
  return addShortcut(x, y, key, options);
}

const CONFIG_BY_DEPTH = {
  18: { buildBlock: basicBlock, blockCounts: [2, 2, 2, 2] },
  34: { buildBlock: basicBlock, blockCounts: [3, 4, 6, 3] },
  50: { buildBlock: bottleneckBlock, blockCounts: [3, 4, 6, 3] },
  101: { buildBlock: bottleneckBlock, blockCounts: [3, 4, 23, 3] },
  152: { buildBlock: bottleneckBlock, blockCounts: [3, 8, 36, 3] },
};

export type ResnetDepth = keyof typeof CONFIG_BY_DEPTH;

/**
 * Builds an image ResNet with torchvision's and timm's keys, and returns the feature maps of its four stages, at
 * strides 4 to 32. A clip is processed frame by frame. `insert` applies to each block of the last two stages.
 */
export function buildResnetStages(input: Node, depth: ResnetDepth, insert?: BlockOptions["insert"]): Node[] {
  const { buildBlock, blockCounts } = CONFIG_BY_DEPTH[depth];
  const framewise = input.shape.length === 5;
  const toPerAxis = (spatial: number, temporal: number): number[] =>
    framewise ? [temporal, spatial, spatial] : [spatial, spatial];
  let x = relu(convNorm(input, ["conv1", "bn1"], 64, { kernel: 7, stride: 2, framewise }));
  x = maxPool(x, { kernel: toPerAxis(3, 1), stride: toPerAxis(2, 1), padding: toPerAxis(1, 0) });
  return blockCounts.map((blockCount, stageIndex) => {
    for (let blockIndex = 0; blockIndex < blockCount; blockIndex++) {
      x = buildBlock(x, `layer${stageIndex + 1}.${blockIndex}`, 64 << stageIndex, {
        stride: stageIndex > 0 && blockIndex === 0 ? 2 : 1,
        framewise,
        insert: stageIndex >= 2 ? insert : undefined,
      });
    }
    return x;
  });
}
