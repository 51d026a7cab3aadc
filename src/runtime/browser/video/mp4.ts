// Demuxes MP4 and QuickTime files, including fragmented ones.

import { createFile, type ISOFile, MP4BoxBuffer, type Sample, type VisualSampleEntry } from "mp4box";
import { type BlobReader, type Packet, READ_BUFFER_BYTES, type VideoTrack } from "./track.js";

/** A track's matrix has 16.16 fixed-point values. */
const FIXED_POINT_ONE = 2 ** 16;

/** Parses the sample tables. The parser returns the offset that it needs next, which skips the media data. */
async function parseBoxes({ blob }: BlobReader): Promise<ISOFile> {
  const file = createFile();
  for (let offset = 0; offset < blob.size;) {
    const buffer = await blob.slice(offset, offset + READ_BUFFER_BYTES).arrayBuffer();
    const nextOffset = file.appendBuffer(MP4BoxBuffer.fromArrayBuffer(buffer, offset));
    offset = Math.max(nextOffset || 0, offset + buffer.byteLength);
  }
  return file;
}

/** Returns the H.264 or H.265 parameter sets. Other codecs have theirs in the packets. */
async function readCodecDescription(reader: BlobReader, entry: VisualSampleEntry): Promise<Uint8Array | undefined> {
  const box = entry.avcC ?? entry.hvcC;
  if (!box) return undefined;
  const { start = 0, hdr_size: headerSize = 8, size } = box;
  return reader.read(start + headerSize, size - headerSize);
}

async function* readPackets(reader: BlobReader, samples: Sample[], startTicks: number): AsyncGenerator<Packet> {
  for (const [index, { offset, size, cts, timescale, is_sync: isKeyframe }] of samples.entries()) {
    yield {
      type: isKeyframe ? "key" : "delta",
      timestamp: Math.round((1e6 * (cts - startTicks)) / timescale),
      data: await reader.read(offset, size),
      progress: index / samples.length,
    };
  }
}

/** Returns the first video track, if there is one. */
export async function findMp4Track(reader: BlobReader): Promise<VideoTrack | undefined> {
  const file = await parseBoxes(reader);
  const track = file.getInfo().videoTracks?.[0];
  const samples = track ? file.getTrackSamplesInfo(track.id) : [];
  if (samples.length === 0) return undefined;
  const entry = samples[0].description as VisualSampleEntry & { pasp?: { hSpacing: number; vSpacing: number } };
  // An edit list trims the video without re-encoding it. An edit with a negative time only delays the start.
  const edit = track.edits?.find(({ media_time: mediaTicks }) => mediaTicks >= 0);
  const firstTicks = samples.reduce((ticks, { cts }) => Math.min(ticks, cts), Infinity);
  const endTicks = samples.reduce((ticks, { cts, duration }) => Math.max(ticks, cts + duration), 0);
  const startTicks = Math.max(firstTicks, edit?.media_time ?? 0);
  const editSeconds = (edit?.segment_duration || Infinity) / track.movie_timescale;
  const [a, d, , b, e] = Array.from(track.matrix, (value) => (value | 0) / FIXED_POINT_ONE);
  return {
    config: {
      codec: track.codec.startsWith("vp08") ? "vp8" : track.codec,
      description: await readCodecDescription(reader, entry),
      codedWidth: entry.width,
      codedHeight: entry.height,
      displayAspectWidth: entry.width * (entry.pasp?.hSpacing || 1),
      displayAspectHeight: entry.height * (entry.pasp?.vSpacing || 1),
    },
    orientation: [a, b, 0, d, e, 0],
    durationSeconds: Math.min(editSeconds, (endTicks - startTicks) / track.timescale),
    packets: readPackets(reader, samples, startTicks),
  };
}
