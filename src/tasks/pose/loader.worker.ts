import type { Box, Crop, Size } from "../../core/geometry.js";
import { computeImageHash, toHashArray } from "../../data/perceptual-hash.js";
import { createCachedDecoder, serveWorkerJobs } from "../../data/worker-thread.js";
import { readImage } from "../../media/images.js";
import { extractCrop } from "../../runtime/pose/estimator.js";
import { type Appearance, applyAppearance } from "./appearance.js";

export interface CropRequest {
  readonly image: string;
  /** The encoded image. If present, it is decoded instead of the file at `image`. */
  readonly bytes?: Uint8Array;
  /** If present, the reply has the hash of the image and of each of these boxes, instead of crops. */
  readonly hashedBoxes?: readonly Box[];
  /** The crops to extract. If there are none, the image is only decoded. */
  readonly views: readonly { readonly crop: Crop; readonly size: Size }[];
  /** Applies to the first of `views`. */
  readonly appearance?: Appearance;
  /** Whether to keep the decoded image for later requests. */
  readonly shouldCache: boolean;
}

/** The size of Node's thread pool, on which images are decoded. */
const DECODE_CONCURRENCY = 4;

const decodeImage = createCachedDecoder(readImage);

serveWorkerJobs(async ({ image, bytes, hashedBoxes, views, appearance, shouldCache }: CropRequest) => {
  const pixels = await (bytes ? readImage(bytes) : decodeImage(image, shouldCache));
  if (hashedBoxes) return [undefined, ...hashedBoxes].map((box) => toHashArray(computeImageHash(pixels, box)));
  const crops = views.map(({ crop, size }) => extractCrop(pixels, crop, size));
  if (appearance) applyAppearance(crops[0], appearance);
  return crops;
}, DECODE_CONCURRENCY);
