import type { Pixels } from "../core/image.js";

export interface VideoFrame extends Pixels {
  /** The presentation timestamp, in seconds from the start of the file. */
  readonly time?: number;
}

/** A video file or a directory of frames, optionally limited to the range from `start` to `end`, in seconds. */
export interface VideoSource {
  readonly path: string;
  readonly start?: number;
  readonly end?: number;
}

/** Formats a video source for error messages. */
export function formatVideoSource({ path, start, end }: VideoSource): string {
  if (start === undefined && end === undefined) return path;
  return `${path} (${start ?? 0} s to ${end === undefined ? "its end" : `${end} s`})`;
}
