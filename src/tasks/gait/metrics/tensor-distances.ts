// The libtorch implementation of the probe-to-gallery distance matrix. `distances.ts` imports it lazily.

import { chunk } from "../../../core/collections.js";
import { type NdArray, stackArrays, unstackArray } from "../../../core/ndarray.js";
import { cdist, copyToDevice, nanToNum } from "../../../torch/functional.js";
import { scope } from "../../../torch/scope.js";
import type { Device, Tensor } from "../../../torch/tensor.js";

const GALLERY_BLOCK_SIZE = 128;

/** Stacks N embeddings as float64 [P, N, D]. In float32, ‖x‖² + ‖y‖² − 2x·y puts equal vectors about 0.01 apart. */
function stackEmbeddings(embeddings: readonly Float32Array[], partCount: number, device: Device): Tensor {
  const shape = [embeddings[0].length / partCount, partCount];
  const arrays = embeddings.map((data): NdArray => ({ dtype: "float32", shape, data }));
  // The MPS backend does not support float64.
  const stacked = copyToDevice(stackArrays(arrays), device.startsWith("mps") ? "cpu" : device);
  return stacked.permute(2, 0, 1).contiguous().to("float64");
}

/** [P, N, D] and [P, M, D] → [N, M]. A non-finite embedding has an infinite distance to every other. */
function computeMeanPartDistances(probes: Tensor, gallery: Tensor): Tensor {
  return nanToNum(cdist(probes, gallery).mean(0), { nan: Infinity, posinf: Infinity }).to("float32");
}

/** Writes each probe's distances to its entry of `rows`. The gallery is copied to `device` one block at a time. */
export function fillDistanceRows(
  rows: readonly Float32Array[],
  probeEmbeddings: readonly Float32Array[],
  galleryEmbeddings: readonly Float32Array[],
  partCount: number,
  device: Device = "cpu",
): void {
  scope(() => {
    const probes = stackEmbeddings(probeEmbeddings, partCount, device);
    for (const [blockIndex, block] of chunk(galleryEmbeddings, GALLERY_BLOCK_SIZE).entries()) {
      const distances = scope(() => computeMeanPartDistances(probes, stackEmbeddings(block, partCount, device)).read());
      for (const [probeIndex, { data }] of unstackArray(distances).entries()) {
        rows[probeIndex].set(data as Float32Array, blockIndex * GALLERY_BLOCK_SIZE);
      }
    }
  });
}
