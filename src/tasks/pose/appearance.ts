// The augmentations that change a crop's pixel values and not its geometry: color jitter and random erasing.

import type { Rectangle } from "../../core/geometry.js";
import type { NdArray } from "../../core/ndarray.js";
import type { Random } from "../../core/random.js";

export interface Appearance {
  /** The factors of the color jitter. A factor of 1 changes nothing. `gains` has one for each RGB channel. */
  readonly color?: { readonly gains: readonly number[]; readonly contrast: number; readonly saturation: number };
  /** The region that is filled with gray, in fractions of the crop's width and height. */
  readonly erased?: Rectangle;
}

const MID_GRAY = 128;
/** The range of each side of an erased region, as a fraction of the crop's. These are RTMPose's values. */
const ERASED_SIDE_RANGE = [0.2, 0.4] as const;
/** The range of the white balance, relative to that of the brightness. */
const WHITE_BALANCE_RATIO = 0.25;

/** Samples brightness, contrast and saturation factors within 1 ± `color`, and erases with probability `eraseChance`. */
export function sampleAppearance(color: number, eraseChance: number, random: Random): Appearance {
  const sampleFactor = (limit: number): number => random.uniform(1 - limit, 1 + limit);
  const [brightness, contrast, saturation] = [color, color, color].map(sampleFactor);
  const gains = [color, color, color].map((limit) => brightness * sampleFactor(WHITE_BALANCE_RATIO * limit));
  const width = random.uniform(...ERASED_SIDE_RANGE);
  const height = random.uniform(...ERASED_SIDE_RANGE);
  const erased = { x: random.uniform(0, 1 - width), y: random.uniform(0, 1 - height), width, height };
  return {
    color: color > 0 ? { gains, contrast, saturation } : undefined,
    erased: random.bernoulli(eraseChance) ? erased : undefined,
  };
}

/** Applies `appearance` to `crop`, uint8 RGB [H, W, 3], in place. */
export function applyAppearance({ shape: [height, width], data }: NdArray<Uint8Array>, appearance: Appearance): void {
  const { color, erased } = appearance;
  if (color) {
    const { gains, contrast, saturation } = color;
    const values = new Uint8ClampedArray(data.buffer, data.byteOffset, data.length);
    for (let offset = 0; offset < values.length; offset += 3) {
      const gray = (values[offset] + values[offset + 1] + values[offset + 2]) / 3;
      // Black stays black, so that the padding around an image looks as it does at inference.
      if (gray === 0) continue;
      for (let channel = 0; channel < 3; channel++) {
        const saturated = gray + saturation * (values[offset + channel] - gray);
        values[offset + channel] = gains[channel] * (MID_GRAY + contrast * (saturated - MID_GRAY));
      }
    }
  }
  if (!erased) return;
  const left = Math.round(erased.x * width);
  const right = Math.round((erased.x + erased.width) * width);
  for (let y = Math.round(erased.y * height); y < Math.round((erased.y + erased.height) * height); y++) {
    data.fill(MID_GRAY, 3 * (y * width + left), 3 * (y * width + right));
  }
}
