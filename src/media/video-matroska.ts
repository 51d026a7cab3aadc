// Wraps uncompressed frames in a Matroska stream, which gives ffmpeg the timestamps that a raw stream cannot.
// The element IDs are those of RFC 9559.

import type { Pixels } from "../core/image.js";

const ELEMENT_IDS = {
  ebml: "1a45dfa3",
  docType: "4282",
  segment: "18538067",
  info: "1549a966",
  timestampScale: "2ad7b1",
  tracks: "1654ae6b",
  trackEntry: "ae",
  trackNumber: "d7",
  trackType: "83",
  codecId: "86",
  defaultDuration: "23e383",
  video: "e0",
  pixelWidth: "b0",
  pixelHeight: "ba",
  uncompressedFourCC: "2eb524",
  cluster: "1f43b675",
  timestamp: "e7",
  simpleBlock: "a3",
};

/** ffmpeg's four-character codes for gray, ya8, rgb24 and rgba, which have 1 to 4 channels. */
const FOURCC_BY_CHANNEL_INDEX = ["Y800", "Y2\0\x08", "RGB\x18", "RGBA"];
/** The size of an element that extends to the end of the stream. */
const UNKNOWN_SIZE = "ff";
/** Track 1, the timestamp of its cluster, and the keyframe flag. */
const BLOCK_HEADER = Buffer.from("81000080", "hex");

function encodeUint64(value: number): Buffer {
  const bytes = Buffer.alloc(8);
  bytes.writeBigUInt64BE(BigInt(Math.round(value)));
  return bytes;
}

/** Returns the chunks of an element, so that nesting does not copy them. */
function encodeElement(name: keyof typeof ELEMENT_IDS, content: number | string | readonly Uint8Array[]): Uint8Array[] {
  if (typeof content === "number") return encodeElement(name, [encodeUint64(content)]);
  if (typeof content === "string") return encodeElement(name, [Buffer.from(content)]);
  const size = encodeUint64(content.reduce((byteCount, { length }) => byteCount + length, 0));
  // This marks a variable-length integer of 8 bytes.
  size[0] = 1;
  return [Buffer.from(ELEMENT_IDS[name], "hex"), size, ...content];
}

/** Starts a stream of frames of the given shape. `frameRate` determines only the duration of the last frame. */
export function encodeMatroskaHeader({ width, height, channels }: Pixels, frameRate: number): Buffer {
  const trackEntry = encodeElement("trackEntry", [
    ...encodeElement("trackNumber", 1),
    ...encodeElement("trackType", 1),
    ...encodeElement("codecId", "V_UNCOMPRESSED"),
    ...encodeElement("defaultDuration", 1e9 / frameRate),
    ...encodeElement("video", [
      ...encodeElement("pixelWidth", width),
      ...encodeElement("pixelHeight", height),
      ...encodeElement("uncompressedFourCC", FOURCC_BY_CHANNEL_INDEX[channels - 1]),
    ]),
  ]);
  return Buffer.concat([
    ...encodeElement("ebml", encodeElement("docType", "matroska")),
    Buffer.from(ELEMENT_IDS.segment + UNKNOWN_SIZE, "hex"),
    // Timestamps are in units of 1,000 nanoseconds.
    ...encodeElement("info", encodeElement("timestampScale", 1000)),
    ...encodeElement("tracks", trackEntry),
  ]);
}

export function encodeMatroskaFrame({ data }: Pixels, timeSeconds: number): Buffer {
  const cluster = encodeElement("cluster", [
    ...encodeElement("timestamp", 1e6 * timeSeconds),
    ...encodeElement("simpleBlock", [BLOCK_HEADER, data]),
  ]);
  return Buffer.concat(cluster);
}
