import type { Affine, Size } from "./geometry.js";
import { clamp, range } from "./math.js";
import { type NdArray, unstackArray } from "./ndarray.js";

/** A uint8 image, row-major, with interleaved channels: [H, W, C]. */
export interface Pixels extends Size {
  readonly channels: number;
  readonly data: Uint8Array;
}

export type Frames = AsyncIterable<Pixels> | Iterable<Pixels>;

/** A uint8 grayscale image, row-major: [H, W]. */
export interface GrayFrame extends Size {
  readonly data: Uint8Array;
}

/** One channel of an image, row-major, with intensities from 0 to 255. */
interface Plane extends Size {
  readonly data: Uint8Array | Float32Array;
}

/** Splits a uint8 array [N, H, W, C] into N images that share its memory. */
export function unstackPixels(array: NdArray): Pixels[] {
  const [, height, width, channels] = array.shape;
  return unstackArray(array).map(({ data }) => ({ width, height, channels, data: data as Uint8Array }));
}

/** Thresholds `frame` to 0 and 255. This removes compression artifacts, which would count as foreground in a mask. */
export function binarizeFrame(frame: GrayFrame): GrayFrame {
  return { ...frame, data: frame.data.map((intensity) => (intensity < 128 ? 0 : 255)) };
}

/** Samples `source` bilinearly at the position to which `outputToSource` maps each output pixel, with zero padding. */
export function warpAffine(source: Pixels, outputToSource: Affine, { width, height }: Size): Pixels {
  const { data: input, channels, width: sourceWidth, height: sourceHeight } = source;
  const [a, b, c, d, e, f] = outputToSource;
  const data = new Uint8Array(width * height * channels);
  for (let v = 0, outputOffset = 0; v < height; v++) {
    for (let u = 0; u < width; u++, outputOffset += channels) {
      const x = a * u + b * v + c;
      const y = d * u + e * v + f;
      if (!(x > -1 && x < sourceWidth && y > -1 && y < sourceHeight)) continue;
      // This truncation equals Math.floor for values above −1, and is faster.
      const left = ((x + 1) | 0) - 1;
      const top = ((y + 1) | 0) - 1;
      // An out-of-bounds neighbor gets weight 0, and an offset that is still in bounds.
      const leftWeight = left < 0 ? 0 : 1 - (x - left);
      const rightWeight = left + 1 < sourceWidth ? x - left : 0;
      const topWeight = top < 0 ? 0 : 1 - (y - top);
      const bottomWeight = top + 1 < sourceHeight ? y - top : 0;
      const topOffset = (Math.max(top, 0) * sourceWidth + Math.max(left, 0)) * channels;
      const bottomOffset = top >= 0 && top + 1 < sourceHeight ? topOffset + sourceWidth * channels : topOffset;
      const xStep = left >= 0 && left + 1 < sourceWidth ? channels : 0;
      for (let k = 0; k < channels; k++) {
        const topValue = leftWeight * input[topOffset + k] + rightWeight * input[topOffset + xStep + k];
        const bottomValue = leftWeight * input[bottomOffset + k] + rightWeight * input[bottomOffset + xStep + k];
        data[outputOffset + k] = topWeight * topValue + bottomWeight * bottomValue + 0.5;
      }
    }
  }
  return { width, height, channels, data };
}

type FilterTap = { readonly index: number; readonly weight: number };

/** Returns the source pixels and weights for output pixel `index` on one axis. `scale` is source size / output size. */
type ResizeFilter = (index: number, scale: number) => FilterTap[];

function computeCubicWeight(distance: number): number {
  const a = -0.75;
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance ** 2 + 1;
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

/** OpenCV's INTER_CUBIC, which does not antialias. */
export const bicubicFilter: ResizeFilter = (index, scale) => {
  const center = (index + 0.5) * scale - 0.5;
  const sourceIndices = [-1, 0, 1, 2].map((offset) => Math.floor(center) + offset);
  return sourceIndices.map((source) => ({ index: source, weight: computeCubicWeight(Math.abs(source - center)) }));
};

/** OpenCV's INTER_AREA: the mean of the source area that the output pixel covers. */
export const areaFilter: ResizeFilter = (index, scale) => {
  const start = index * scale;
  const end = (index + 1) * scale;
  const taps: FilterTap[] = [];
  for (let source = Math.floor(start); source < end; source++) {
    taps.push({ index: source, weight: (Math.min(end, source + 1) - Math.max(start, source)) / scale });
  }
  return taps;
};

/** Resizes `plane` to `height` rows and transposes it, so two calls resize both axes. Edges are replicated. */
function resizeRowsAndTranspose(plane: Plane, height: number, filter: ResizeFilter): Plane {
  const { data: input, width, height: sourceHeight } = plane;
  const data = new Float32Array(width * height);
  const rowSums = new Float32Array(width);
  for (let y = 0; y < height; y++) {
    rowSums.fill(0);
    for (const { index, weight } of filter(y, sourceHeight / height)) {
      const rowOffset = clamp(index, 0, sourceHeight - 1) * width;
      for (let x = 0; x < width; x++) rowSums[x] += weight * input[rowOffset + x];
    }
    for (let x = 0; x < width; x++) data[x * height + y] = rowSums[x];
  }
  return { width: height, height: width, data };
}

/** Resizes `plane`, and rounds and clamps the result to uint8. */
export function resizePlane(plane: Plane, { width, height }: Size, filter: ResizeFilter): Uint8Array {
  const { data } = resizeRowsAndTranspose(resizeRowsAndTranspose(plane, height, filter), width, filter);
  return new Uint8Array(new Uint8ClampedArray(data).buffer);
}

/** Splits an image into red, green and blue planes, each resized to `size`. A grayscale channel is repeated. */
export function toRgbPlanes({ width, height, channels, data }: Pixels, size: Size): Uint8Array[] {
  return range(3).map((channel) => {
    const plane = new Uint8Array(width * height);
    for (let i = 0, offset = channels < 3 ? 0 : channel; i < plane.length; i++, offset += channels) {
      plane[i] = data[offset];
    }
    if (size.width === width && size.height === height) return plane;
    return resizePlane({ width, height, data: plane }, size, size.width < width ? areaFilter : bicubicFilter);
  });
}

/** Returns a view of a plane without its leading and trailing all-zero rows. The plane must have a nonzero pixel. */
export function trimBlankRows({ data, width }: Plane): Plane {
  let firstIndex = 0;
  while (data[firstIndex] === 0) firstIndex++;
  let lastIndex = data.length - 1;
  while (data[lastIndex] === 0) lastIndex--;
  const startRow = Math.floor(firstIndex / width);
  const endRow = Math.floor(lastIndex / width) + 1;
  return { width, height: endRow - startRow, data: data.subarray(startRow * width, endRow * width) };
}

/** Copies `columnCount` columns of `plane`, starting at `left`. Out-of-bounds columns are zero. */
export function sliceColumns<P extends Plane>(plane: P, left: number, columnCount: number): P["data"] {
  const { data: input, width, height } = plane;
  const length = columnCount * height;
  const output = input instanceof Float32Array ? new Float32Array(length) : new Uint8Array(length);
  const start = Math.max(left, 0);
  const end = Math.min(left + columnCount, width);
  for (let y = 0; y < height; y++) {
    output.set(input.subarray(y * width + start, y * width + end), y * columnCount + start - left);
  }
  return output;
}
