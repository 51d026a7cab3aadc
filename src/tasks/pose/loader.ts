import { type Box, type Crop, expandToAspectRatio, type Size } from "../../core/geometry.js";
import { type NdArray, stackArrays } from "../../core/ndarray.js";
import { fromHashArray, type PerceptualHash } from "../../data/perceptual-hash.js";
import { WorkerPool } from "../../data/worker-pool.js";
import type { NamedArrays } from "../../graph/weights.js";
import type { Device } from "../../torch/tensor.js";
import type { Appearance } from "./appearance.js";
import type { PersonInstance } from "./datasets/dataset.js";
import type { CropRequest } from "./loader.worker.js";

/** Returns the key of a batch's crops of `size`, which are RGB uint8 [B, H, W, 3]. */
export function getPixelsKey({ width, height }: Size): string {
  return `pixels${height}x${width}`;
}

export interface CropSample extends Pick<PersonInstance, "image" | "bytes"> {
  readonly crop: Crop;
  /** Applies to the crop at the first size only, which is the student's. */
  readonly appearance?: Appearance;
}

/** The pose task's data loader. It decodes images and extracts person crops on worker threads. */
export class CropLoader implements AsyncDisposable {
  readonly #workers: WorkerPool<CropRequest, NdArray[]>;
  readonly #shouldCache: boolean;

  /** With `shouldCache`, the workers keep decoded images in memory for later epochs. */
  constructor(device: Device, shouldCache: boolean) {
    this.#workers = new WorkerPool(new URL("./loader.worker.js", import.meta.url), device);
    this.#shouldCache = shouldCache;
  }

  /** Extracts each sample's crop at each of `sizes`, expanded to that size's aspect ratio. See `getPixelsKey`. */
  async loadBatch(samples: readonly CropSample[], sizes: readonly Size[]): Promise<NamedArrays> {
    const sizesByKey = new Map(sizes.map(({ width, height }) => [getPixelsKey({ width, height }), { width, height }]));
    const distinctSizes = [...sizesByKey.values()];
    const cropsBySample = await Promise.all(
      samples.map(({ image, bytes, crop, appearance }) => {
        const views = distinctSizes.map((size) => ({ crop: expandToAspectRatio(crop, size), size }));
        return this.#workers.run(image, { image, bytes, views, appearance, shouldCache: this.#shouldCache });
      }),
    );
    return Object.fromEntries(
      distinctSizes.map((size, sizeIndex) => [
        getPixelsKey(size),
        stackArrays(cropsBySample.map((crops) => crops[sizeIndex])),
      ]),
    );
  }

  /** Extracts each sample's crop at one size, as uint8 [B, H, W, 3]. */
  async loadPixels(samples: readonly CropSample[], size: Size): Promise<NdArray> {
    return (await this.loadBatch(samples, [size]))[getPixelsKey(size)];
  }

  /** Decodes the file at `image`, and rejects if it is unreadable. */
  async preload(image: string): Promise<void> {
    await this.#workers.run(image, { image, views: [], shouldCache: this.#shouldCache });
  }

  /** Decodes the file at `image` as `preload` does, and returns its hash followed by the hash of each of `boxes`. */
  async computeHashes(image: string, boxes: readonly Box[]): Promise<(PerceptualHash | undefined)[]> {
    const request = { image, hashedBoxes: boxes, views: [], shouldCache: this.#shouldCache };
    return (await this.#workers.run(image, request)).map(fromHashArray);
  }

  close(): Promise<void> {
    return this.#workers.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
