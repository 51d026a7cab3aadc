import type { Pixels } from "../../src/core/image.js";
import { range } from "../../src/core/math.js";
import { Random } from "../../src/core/random.js";
import { fromPixels } from "../../src/media/canvas.js";
import { readImage } from "../../src/media/images.js";

const GRID_SIZE = 10;

/** Creates a square RGB image of random gray blocks, which has enough detail for a perceptual hash. */
export function createTexture(seed: string | number, size: number): Pixels {
  const random = new Random("texture", seed);
  const intensities = range(GRID_SIZE ** 2).map(() => random.integer(256));
  const toCell = (position: number): number => Math.floor((position * GRID_SIZE) / size);
  const data = new Uint8Array(3 * size * size).map((_, offset) => {
    const pixel = Math.floor(offset / 3);
    return intensities[GRID_SIZE * toCell(Math.floor(pixel / size)) + toCell(pixel % size)];
  });
  return { width: size, height: size, channels: 3, data };
}

/** Resizes a square image to `size`, and passes it through JPEG compression. */
export async function reencodeImage(image: Pixels, size: number): Promise<Pixels> {
  return readImage(await fromPixels(image).resize(size, size).jpeg({ quality: 70 }).toBuffer());
}
