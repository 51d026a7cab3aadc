import type { Graph, Node } from "../../../graph/graph.js";
import { add, channelsOf, conv, extentOf, resize } from "../../../graph/layers.js";
import { buildStackedHourglass, type HourglassConfig, normRelu, residualBlock } from "./hourglass.js";

const SCALE_FACTORS = [1, 2, 3, 4].map((level) => 2 ** (-level / 4));

function preActivationConv(x: Node, key: string, channelCount: number, kernel = 1): Node {
  return conv(normRelu(x, `${key}.bn`), `${key}.conv`, channelCount, { kernel });
}

/**
 * The sum of 3×3 convolutions at four scales. It downsamples bilinearly, because the original's fractional max
 * pooling is random and cannot be exported.
 */
function multiScaleConv(x: Node, key: string): Node {
  const levels = SCALE_FACTORS.map((factor, level) => {
    const scaledSize = extentOf(x).map((size) => Math.floor(size * factor));
    const filtered = conv(resize(x, scaledSize, "bilinear"), `${key}.${level}`, channelsOf(x), { kernel: 3 });
    return resize(filtered, extentOf(x), "bilinear");
  });
  return add(...levels);
}

/** A pyramid residual module. With `hasProjection`, the shortcut is a 1×1 convolution. */
function pyramidBlock(x: Node, key: string, channelCount: number, hasProjection: boolean): Node {
  const innerChannelCount = channelCount / 2;
  const mainInput = preActivationConv(x, `${key}.main.0`, innerChannelCount);
  const main = preActivationConv(mainInput, `${key}.main.1`, innerChannelCount, 3);
  const reduced = normRelu(preActivationConv(x, `${key}.reduce`, Math.floor(channelCount / 9)), `${key}.pyramid.bn`);
  const pyramid = preActivationConv(multiScaleConv(reduced, `${key}.pyramid`), `${key}.expand`, innerChannelCount);
  const shortcut = hasProjection ? preActivationConv(x, `${key}.shortcut`, channelCount) : x;
  return add(preActivationConv(add(main, pyramid), `${key}.merge`, channelCount), shortcut);
}

/** Builds PyraNet (Yang et al., ICCV 2017): a stacked hourglass with pyramid blocks on its larger feature maps. */
export function buildPyraNet(image: Node, jointCount: number, config: HourglassConfig): Graph {
  // This is 16 for a 256×256 input. It is relative to the input, so that the same weights fit every input size.
  const minPyramidHeight = extentOf(image)[0] / 16;
  return buildStackedHourglass(image, jointCount, config, {
    block(x, key, channelCount, precedesUpsampling = false) {
      const block = extentOf(x)[0] >= minPyramidHeight ? pyramidBlock : residualBlock;
      return block(x, key, channelCount, precedesUpsampling || channelsOf(x) !== channelCount);
    },
    neck: normRelu,
  });
}
