// An encoder for TensorBoard's event files: TensorFlow's `Event` protobuf messages, each framed as a TFRecord.
import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";

/** The reflected Castagnoli polynomial. */
const CRC32C_POLYNOMIAL = 0x82f63b78;
const CRC32C_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let remainder = byte;
  for (let bit = 0; bit < 8; bit++) remainder = (remainder >>> 1) ^ (remainder & 1 ? CRC32C_POLYNOMIAL : 0);
  return remainder;
});

/** The value of `SessionLog.SessionStatus.START`. */
const SESSION_START = 1;

/** Returns the CRC-32C of `bytes`, masked as the TFRecord format requires. */
function computeMaskedCrc(bytes: Uint8Array): number {
  let state = -1;
  for (const byte of bytes) state = CRC32C_TABLE[(state ^ byte) & 0xff] ^ (state >>> 8);
  const crc = ~state >>> 0;
  return (((crc >>> 15) | (crc << 17)) + 0xa282ead8) >>> 0;
}

function encodeRecord(event: BinaryWriter): Uint8Array {
  const data = event.finish();
  const length = new BinaryWriter().fixed64(data.length).finish();
  return new BinaryWriter()
    .raw(length)
    .fixed32(computeMaskedCrc(length))
    .raw(data)
    .fixed32(computeMaskedCrc(data))
    .finish();
}

/** Writes the `wall_time` and `step` fields of an `Event`. */
function beginEvent(time: Date, step: number): BinaryWriter {
  const event = new BinaryWriter().tag(1, WireType.Bit64).double(time.getTime() / 1000);
  return event.tag(2, WireType.Varint).int64(step);
}

/** Returns a file's first two records. The session start makes a running TensorBoard discard earlier files' events. */
export function encodeFileStartEvents(time: Date): Uint8Array[] {
  const fileVersion = beginEvent(time, 0).tag(3, WireType.LengthDelimited).string("brain.Event:2");
  const sessionLog = beginEvent(time, 0).tag(7, WireType.LengthDelimited).fork();
  return [encodeRecord(fileVersion), encodeRecord(sessionLog.tag(1, WireType.Varint).int32(SESSION_START).join())];
}

export function encodeScalarEvent(time: Date, step: number, scalars: Readonly<Record<string, number>>): Uint8Array {
  const summary = beginEvent(time, step).tag(5, WireType.LengthDelimited).fork();
  for (const [name, value] of Object.entries(scalars)) {
    summary.tag(1, WireType.LengthDelimited).fork().tag(1, WireType.LengthDelimited).string(name);
    summary.tag(2, WireType.Bit32).float(Math.fround(value)).join();
  }
  return encodeRecord(summary.join());
}
