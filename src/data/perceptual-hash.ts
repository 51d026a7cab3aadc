import type { Box } from "../core/geometry.js";
import type { Pixels } from "../core/image.js";
import { clamp, median, range } from "../core/math.js";
import type { NdArray } from "../core/ndarray.js";

// Model cards store these hashes, so a change to their computation makes the training records of saved models useless.

/**
 * The signs of an image's 16 × 16 lowest DCT coefficients (pHash), in which similar images have a small Hamming
 * distance, followed by one word with its mean color.
 */
export type PerceptualHash = Uint32Array;

const FREQUENCY_COUNT = 16;
export const HASH_WORD_COUNT = FREQUENCY_COUNT ** 2 / 32;
export const STORED_WORD_COUNT = HASH_WORD_COUNT + 1;
/** One pose on two plain backgrounds has the same signs, so the mean of each channel must also be this near. */
const MAX_COLOR_DIFFERENCE = 24;

type IntegerImage = Omit<Pixels, "data"> & { readonly data: Uint8Array | Int16Array };

const THUMBNAIL_SIZE = 32;
/** Each thumbnail pixel is the mean of this many samples along each axis, whatever the size of the image. */
const SAMPLES_PER_CELL = 12;
/** Below this median magnitude, in intensity levels, noise determines the signs, as in a blank or striped image. */
const MIN_MEDIAN_COEFFICIENT = 0.5;

/** The DCT-II basis, [FREQUENCY_COUNT][THUMBNAIL_SIZE]. */
const DCT_BASIS = range(FREQUENCY_COUNT).map((frequency) =>
  Float64Array.from(
    range(THUMBNAIL_SIZE),
    (x) => Math.sqrt(2 / THUMBNAIL_SIZE) * Math.cos((Math.PI * frequency * (x + 0.5)) / THUMBNAIL_SIZE),
  ),
);

/** Returns evenly spaced pixel indices in the `length` pixels around `center`, clamped to an axis of `axisLength`. */
function listSamplePositions(center: number, length: number, axisLength: number): Int32Array {
  const count = THUMBNAIL_SIZE * SAMPLES_PER_CELL;
  return new Int32Array(count).map((_, index) =>
    clamp(Math.round(center + length * ((index + 0.5) / count - 0.5)), 0, axisLength - 1),
  );
}

function getImageBox({ width, height }: IntegerImage): Box {
  return { center: { x: (width - 1) / 2, y: (height - 1) / 2 }, width, height };
}

/** Packs the mean of each of the first three channels in `box` into one byte of the result. */
function computeMeanColor({ width, height, channels, data }: Pixels, box: Box): number {
  const isCellCenter = (_: number, index: number): boolean => index % SAMPLES_PER_CELL === SAMPLES_PER_CELL / 2;
  const columns = listSamplePositions(box.center.x, box.width, width).filter(isCellCenter);
  const rows = listSamplePositions(box.center.y, box.height, height).filter(isCellCenter);
  let color = 0;
  for (const channel of range(Math.min(channels, 3))) {
    let sum = 0;
    for (const y of rows) for (const x of columns) sum += data[(y * width + x) * channels + channel];
    color |= Math.round(sum / THUMBNAIL_SIZE ** 2) << (8 * channel);
  }
  return color;
}

/** Averages the channels of `box` into a THUMBNAIL_SIZE × THUMBNAIL_SIZE grid. */
function computeThumbnail({ width, height, channels, data }: IntegerImage, box: Box): Float64Array {
  const columnOffsets = listSamplePositions(box.center.x, box.width, width).map((x) => x * channels);
  const rows = listSamplePositions(box.center.y, box.height, height);
  const sums = new Float64Array(THUMBNAIL_SIZE ** 2);
  const rowSums = new Int32Array(THUMBNAIL_SIZE);
  for (let rowIndex = 0; rowIndex < rows.length; rowIndex++) {
    // In a small image, consecutive samples are in the same row.
    if (rowIndex === 0 || rows[rowIndex] !== rows[rowIndex - 1]) {
      rowSums.fill(0);
      const rowOffset = rows[rowIndex] * width * channels;
      for (let columnIndex = 0; columnIndex < columnOffsets.length; columnIndex++) {
        const offset = rowOffset + columnOffsets[columnIndex];
        let sum = 0;
        for (let channel = 0; channel < channels; channel++) sum += data[offset + channel];
        rowSums[(columnIndex / SAMPLES_PER_CELL) | 0] += sum;
      }
    }
    const cellOffset = THUMBNAIL_SIZE * Math.floor(rowIndex / SAMPLES_PER_CELL);
    for (let cell = 0; cell < THUMBNAIL_SIZE; cell++) sums[cellOffset + cell] += rowSums[cell];
  }
  return sums.map((sum) => sum / (channels * SAMPLES_PER_CELL ** 2));
}

/** Transforms each row, and transposes: [N, THUMBNAIL_SIZE] → [FREQUENCY_COUNT, N]. */
function transformRows(values: Float64Array): Float64Array {
  const rowCount = values.length / THUMBNAIL_SIZE;
  const coefficients = new Float64Array(FREQUENCY_COUNT * rowCount);
  for (const [frequency, basis] of DCT_BASIS.entries()) {
    for (let row = 0; row < rowCount; row++) {
      let sum = 0;
      for (let x = 0; x < THUMBNAIL_SIZE; x++) sum += basis[x] * values[row * THUMBNAIL_SIZE + x];
      coefficients[frequency * rowCount + row] = sum;
    }
  }
  return coefficients;
}

function hashThumbnail(thumbnail: Float64Array): PerceptualHash | undefined {
  const coefficients = transformRows(transformRows(thumbnail));
  if (median(Array.from(coefficients, Math.abs)) < MIN_MEDIAN_COEFFICIENT) return undefined;
  const hash = new Uint32Array(STORED_WORD_COUNT);
  for (const [bit, coefficient] of coefficients.entries()) if (coefficient > 0) hash[bit >> 5] |= 1 << (bit & 31);
  return hash;
}

/** Hashes `region` of `image`, by default all of it. Returns undefined if it has too little detail to be identified. */
export function computeImageHash(image: Pixels, region: Box = getImageBox(image)): PerceptualHash | undefined {
  const hash = hashThumbnail(computeThumbnail(image, region));
  if (hash) hash[HASH_WORD_COUNT] = computeMeanColor(image, region);
  return hash;
}

/** Reduces `frame` to the resolution that is hashed, so that a long sequence can be kept for `computeMotionHash`. */
export function createHashedFrame(frame: Pixels): Pixels {
  const data = Uint8Array.from(computeThumbnail(frame, getImageBox(frame)), Math.round);
  return { width: THUMBNAIL_SIZE, height: THUMBNAIL_SIZE, channels: 1, data };
}

const MAX_HASHED_FRAME_COUNT = 32;

/** Returns the indices of the evenly spaced frames that `computeMotionHash` takes from a sequence of `frameCount`. */
export function listHashedFrameIndices(frameCount: number): number[] {
  const count = Math.min(frameCount, MAX_HASHED_FRAME_COUNT);
  return range(count).map((index) => Math.floor(((index + 0.5) * frameCount) / count));
}

/**
 * Hashes the difference between the mean frames of the two halves of a sequence. A static background cancels, and so
 * does the mean silhouette, so that clips from one fixed camera and gait sequences have unrelated hashes.
 */
export function computeMotionHash(frames: readonly Pixels[]): PerceptualHash | undefined {
  const halfCount = Math.floor(frames.length / 2);
  if (halfCount === 0 || frames.some(({ data }) => data.length !== frames[0].data.length)) return undefined;
  const differences = new Int16Array(frames[0].data.length);
  for (const index of range(halfCount)) {
    const early = frames[index].data;
    const late = frames[frames.length - 1 - index].data;
    for (let offset = 0; offset < differences.length; offset++) differences[offset] += late[offset] - early[offset];
  }
  return hashThumbnail(
    computeThumbnail({ ...frames[0], data: differences }, getImageBox(frames[0])).map((sum) => sum / halfCount),
  );
}

/** Wraps `hash` for the reply of a worker thread. An empty array represents a missing hash. */
export function toHashArray(hash: PerceptualHash | undefined): NdArray {
  const data = new Int32Array(hash ?? []);
  return { dtype: "int32", shape: [data.length], data };
}

export function fromHashArray({ data }: NdArray): PerceptualHash | undefined {
  return data.length > 0 ? new Uint32Array(data as Int32Array) : undefined;
}

export function haveSimilarColors(first: PerceptualHash, second: PerceptualHash): boolean {
  for (let shift = 0; shift < 24; shift += 8) {
    const difference = ((first[HASH_WORD_COUNT] >> shift) & 255) - ((second[HASH_WORD_COUNT] >> shift) & 255);
    if (Math.abs(difference) > MAX_COLOR_DIFFERENCE) return false;
  }
  return true;
}

export function computeHammingDistance(first: PerceptualHash, second: PerceptualHash): number {
  let distance = 0;
  for (let word = 0; word < HASH_WORD_COUNT; word++) {
    let bits = first[word] ^ second[word];
    bits -= (bits >>> 1) & 0x55555555;
    bits = (bits & 0x33333333) + ((bits >>> 2) & 0x33333333);
    distance += Math.imul((bits + (bits >>> 4)) & 0x0f0f0f0f, 0x01010101) >>> 24;
  }
  return distance;
}

/** The bits of the odd horizontal frequencies, whose coefficients a horizontal flip negates. */
const ODD_FREQUENCY_MASK = 0xaaaaaaaa;

/** Returns the hash of the horizontally flipped image or sequence. */
export function flipHash(hash: PerceptualHash): PerceptualHash {
  return hash.map((word, index) => (index < HASH_WORD_COUNT ? word ^ ODD_FREQUENCY_MASK : word));
}
