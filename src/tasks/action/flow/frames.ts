import { chunk } from "../../../core/collections.js";
import type { Size } from "../../../core/geometry.js";
import type { Frames, Pixels } from "../../../core/image.js";
import { copyToDevice, stack, tensor } from "../../../torch/functional.js";
import { scope } from "../../../torch/scope.js";
import type { Device, Tensor } from "../../../torch/tensor.js";
import { selectByDevice } from "../../../train/recipe.js";
import { opticalFlow } from "./tvl1.js";

/** The displacement in pixels that the byte value 255 encodes. The value 0 encodes its negative. */
const FLOW_LIMIT = 20;
/** The BT.601 luma weights of red, green and blue, in thousandths so that the sum is exact on every device. */
const LUMA_WEIGHTS = [299, 587, 114];
/** A CPU is fastest when a batch fits in its cache. A GPU needs large batches to amortize kernel launches. */
const PIXELS_PER_BATCH = { cpu: 2 ** 15, gpu: 2 ** 21 };

/**
 * Yields the optical flow from each RGB frame to the next, encoded as by `computeFlowFrames`. A one-frame video yields
 * one frame of zero flow.
 */
export async function* generateFlowFrames(frames: Frames, device: Device): AsyncGenerator<Pixels> {
  const pairs: [Pixels, Pixels][] = [];
  for await (const pair of generateFramePairs(frames)) {
    pairs.push(pair);
    if (pairs.length >= computeBatchSize(pair[0], device)) yield* computeFlowFrames(pairs.splice(0), device);
  }
  yield* computeFlowFrames(pairs, device);
}

/** Computes the optical flow of each pair of equally sized RGB frames, as uint8 channels (x, y) over ±FLOW_LIMIT. */
export function computeFlowFrames(pairs: readonly [Pixels, Pixels][], device: Device): Pixels[] {
  if (pairs.length === 0) return [];
  return chunk(pairs, computeBatchSize(pairs[0][0], device)).flatMap((batch) =>
    scope(() => {
      const firstFrames = stack(batch.map(([first]) => toGrayscale(first, device)));
      const secondFrames = stack(batch.map(([, second]) => toGrayscale(second, device)));
      return quantizeFlow(opticalFlow(firstFrames, secondFrames));
    }),
  );
}

/** Yields each frame with its successor. The frame of a one-frame video is paired with itself. */
async function* generateFramePairs(frames: Frames): AsyncGenerator<[Pixels, Pixels]> {
  let previous: Pixels | undefined;
  let frameCount = 0;
  for await (const frame of frames) {
    if (previous) yield [previous, frame];
    previous = frame;
    frameCount++;
  }
  if (previous && frameCount === 1) yield [previous, previous];
}

function computeBatchSize({ width, height }: Size, device: Device): number {
  return Math.ceil(selectByDevice(PIXELS_PER_BATCH, device) / (width * height));
}

/** Converts an RGB frame to intensities of 0 to 255, [H, W]. */
function toGrayscale({ width, height, channels, data }: Pixels, device: Device): Tensor {
  return scope(() => {
    const rgb = copyToDevice({ dtype: "uint8", shape: [height, width, channels], data }, device);
    return rgb
      .mul(tensor(LUMA_WEIGHTS, [3], { device }))
      .sum(2)
      .div(1000);
  });
}

/** Quantizes flow [B, 2, H, W] to B uint8 frames of two channels. */
function quantizeFlow(flow: Tensor): Pixels[] {
  const [, channels, height, width] = flow.shape;
  const scaledFlow = flow
    .clamp(-FLOW_LIMIT, FLOW_LIMIT)
    .add(FLOW_LIMIT)
    .mul(255 / (2 * FLOW_LIMIT));
  const frames = scaledFlow.round().to("uint8").moveAxis(1, 3).unbind();
  return frames.map((frame) => ({ width, height, channels, data: frame.read().data as Uint8Array }));
}
