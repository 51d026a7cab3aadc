// Demuxes WebM and Matroska files (RFC 9559), including the unindexed ones that MediaRecorder writes.

import type { BlobReader, Packet, VideoTrack } from "./track.js";

const IDS = {
  segment: 0x18538067,
  info: 0x1549a966,
  timestampScale: 0x2ad7b1,
  tracks: 0x1654ae6b,
  trackEntry: 0xae,
  trackNumber: 0xd7,
  codecId: 0x86,
  codecPrivate: 0x63a2,
  video: 0xe0,
  pixelWidth: 0xb0,
  pixelHeight: 0xba,
  displayWidth: 0x54b0,
  displayHeight: 0x54ba,
  projection: 0x7670,
  projectionPoseRoll: 0x7675,
  cluster: 0x1f43b675,
  timestamp: 0xe7,
  simpleBlock: 0xa3,
  blockGroup: 0xa0,
  block: 0xa1,
  referenceBlock: 0xfb,
};

/** The master elements that are entered. Their sizes are not used, because a live recording leaves them unknown. */
const ENTERED_IDS = new Set([IDS.segment, IDS.info, IDS.tracks, IDS.video, IDS.projection, IDS.cluster]);
/** An ID has up to 4 bytes, and a size up to 8. */
const MAX_HEADER_BYTES = 12;
const DEFAULT_NANOSECONDS_PER_TICK = 1e6;
const KEYFRAME_FLAG = 0x80;

/** `start` and `end` are the file offsets of the element's content. */
interface Element {
  readonly id: number;
  readonly start: number;
  readonly end: number;
}

/** The contents of an element's descendants, by ID. */
type Fields = Map<number, Uint8Array<ArrayBuffer>>;

function parseUint(bytes?: Uint8Array): number {
  return bytes?.reduce((value, byte) => 256 * value + byte, 0) ?? 0;
}

function parseBigEndianFloat(bytes: Uint8Array): number {
  const view = new DataView(bytes.buffer, bytes.byteOffset);
  return bytes.length === 4 ? view.getFloat32(0) : view.getFloat64(0);
}

/** Parses a variable-length integer, whose leading zero bits give its length. */
function parseVarint(bytes: Uint8Array): { value: number; length: number } {
  const length = Math.clz32(bytes[0]) - 23;
  if (length > Math.min(8, bytes.length)) throw new RangeError("the file is truncated or corrupt");
  return { value: parseUint(Uint8Array.of(bytes[0] & (0xff >> length), ...bytes.subarray(1, length))), length };
}

async function* readElements(reader: BlobReader, offset: number, end: number): AsyncGenerator<Element> {
  while (offset < end) {
    const header = await reader.read(offset, Math.min(MAX_HEADER_BYTES, end - offset));
    const idLength = parseVarint(header).length;
    const id = parseUint(header.subarray(0, idLength));
    const size = parseVarint(header.subarray(idLength));
    const start = offset + idLength + size.length;
    offset = ENTERED_IDS.has(id) ? start : start + size.value;
    yield { id, start, end: offset };
  }
}

function readContent(reader: BlobReader, { start, end }: Element): Promise<Uint8Array<ArrayBuffer>> {
  return reader.read(start, end - start);
}

async function readFields(reader: BlobReader, { start, end }: Element): Promise<Fields> {
  const fields: Fields = new Map();
  for await (const element of readElements(reader, start, end))
    fields.set(element.id, await readContent(reader, element));
  return fields;
}

/** Returns the WebCodecs name. A decoder takes the level and bit depth from the stream, so those need not be exact. */
function getCodecName(track: Fields): string {
  const codecId = new TextDecoder().decode(track.get(IDS.codecId)).replaceAll("\0", "");
  const record = track.get(IDS.codecPrivate) ?? new Uint8Array(4);
  const namesById = new Map([
    ["V_VP8", "vp8"],
    ["V_VP9", "vp09.00.10.08"],
    ["V_AV1", `av01.${record[1] >> 5}.04M.08`],
    ["V_MPEG4/ISO/AVC", `avc1.${parseUint(record.subarray(1, 4)).toString(16).padStart(6, "0")}`],
    ["V_MPEGH/ISO/HEVC", `hvc1.${record[1] & 31}.6.L93.B0`],
  ]);
  return namesById.get(codecId) ?? codecId;
}

function createDecoderConfig(track: Fields): VideoDecoderConfig {
  const codec = getCodecName(track);
  const codedWidth = parseUint(track.get(IDS.pixelWidth));
  const codedHeight = parseUint(track.get(IDS.pixelHeight));
  return {
    codec,
    description: /^(avc1|hvc1)/.test(codec) ? track.get(IDS.codecPrivate) : undefined,
    codedWidth,
    codedHeight,
    displayAspectWidth: parseUint(track.get(IDS.displayWidth)) || codedWidth,
    displayAspectHeight: parseUint(track.get(IDS.displayHeight)) || codedHeight,
  };
}

async function* readPackets(reader: BlobReader, trackNumber: number): AsyncGenerator<Packet> {
  let nanosecondsPerTick = DEFAULT_NANOSECONDS_PER_TICK;
  let clusterTicks = 0;
  let startTicks: number | undefined;
  for await (const element of readElements(reader, 0, reader.blob.size)) {
    if (element.id === IDS.timestampScale) nanosecondsPerTick = parseUint(await readContent(reader, element));
    if (element.id === IDS.timestamp) clusterTicks = parseUint(await readContent(reader, element));
    const group = element.id === IDS.blockGroup ? await readFields(reader, element) : undefined;
    const block = element.id === IDS.simpleBlock ? await readContent(reader, element) : group?.get(IDS.block);
    if (!block) continue;
    // A block has its track number, an int16 time relative to its cluster, a byte of flags, and the packet.
    const { value, length } = parseVarint(block);
    if (value !== trackNumber) continue;
    const ticks = clusterTicks + new DataView(block.buffer, block.byteOffset).getInt16(length);
    startTicks ??= ticks;
    const isKeyframe = group ? !group.has(IDS.referenceBlock) : block[length + 2] & KEYFRAME_FLAG;
    yield {
      type: isKeyframe ? "key" : "delta",
      timestamp: Math.round(((ticks - startTicks) * nanosecondsPerTick) / 1000),
      data: block.subarray(length + 3),
      progress: element.start / reader.blob.size,
    };
  }
}

/** Returns the first video track, if there is one. */
export async function findMatroskaTrack(reader: BlobReader): Promise<VideoTrack | undefined> {
  for await (const element of readElements(reader, 0, reader.blob.size)) {
    if (element.id === IDS.cluster) break;
    const track = element.id === IDS.trackEntry ? await readFields(reader, element) : undefined;
    if (!track?.has(IDS.video)) continue;
    // The roll is counterclockwise, in degrees.
    const roll = track.get(IDS.projectionPoseRoll);
    const radians = roll?.length ? (parseBigEndianFloat(roll) * Math.PI) / 180 : 0;
    const [cos, sin] = [Math.cos(radians), Math.sin(radians)].map(Math.round);
    return {
      config: createDecoderConfig(track),
      orientation: [cos, sin, 0, -sin, cos, 0],
      packets: readPackets(reader, parseUint(track.get(IDS.trackNumber))),
    };
  }
  return undefined;
}
