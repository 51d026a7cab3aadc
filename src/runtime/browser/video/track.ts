// The interface between the demuxers and the decoder.

import type { Affine } from "../../../core/geometry.js";

/** One encoded frame. `timestamp` is in microseconds from the start of the video. */
export interface Packet extends EncodedVideoChunkInit {
  /** The fraction of the file that has been read, from 0 to 1. */
  readonly progress: number;
}

export interface VideoTrack {
  readonly config: VideoDecoderConfig;
  /** The rotation or flip from a decoded frame to an upright one. Its translation is ignored. */
  readonly orientation: Affine;
  /** Undefined if the container's header does not have it. */
  readonly durationSeconds?: number;
  /** The packets in decoding order. */
  readonly packets: AsyncIterable<Packet>;
}

/** Each read of a `Blob` is a request to another process, so small reads are served from a buffer of this size. */
export const READ_BUFFER_BYTES = 2 ** 20;

/** Reads ranges of a `Blob` without loading all of it. */
export class BlobReader {
  #buffer = new Uint8Array();
  #bufferOffset = 0;

  constructor(readonly blob: Blob) {}

  /** Throws if the range extends beyond the end of the file. */
  async read(offset: number, byteCount: number): Promise<Uint8Array<ArrayBuffer>> {
    if (offset + byteCount > this.blob.size) throw new RangeError("the file is truncated");
    if (offset < this.#bufferOffset || offset + byteCount > this.#bufferOffset + this.#buffer.length) {
      const slice = this.blob.slice(offset, offset + Math.max(byteCount, READ_BUFFER_BYTES));
      this.#buffer = new Uint8Array(await slice.arrayBuffer());
      this.#bufferOffset = offset;
    }
    return this.#buffer.subarray(offset - this.#bufferOffset, offset - this.#bufferOffset + byteCount);
  }
}
