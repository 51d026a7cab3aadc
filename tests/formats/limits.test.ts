import { readdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";
import { readMat } from "../../src/formats/mat.js";
import { readPickle } from "../../src/formats/pickle.js";
import { readSafetensors } from "../../src/formats/safetensors.js";
import { encodeMatElement, encodeMatFile, encodeMatMatrix } from "../support/mat.js";
import { compressElement, encodeStructs } from "./mat-encoder.js";
import {
  encodeCall,
  encodeGlobal,
  encodePickle,
  encodeTensor,
  encodeZipCheckpoint,
  rawOpcodes,
} from "./pickle-encoder.js";
import { encodeRawSafetensors, expectReadError, readPth, writeTempFile } from "./support.js";

const MIB = 2 ** 20;
const weights = { weight: encodeTensor([6], [1]) };
const encodeOpcodes = (text) => Buffer.from(`\x80\x02${text}.`, "latin1");

/** Overwrites the uint32 at `offset` in the last entry of the central directory. */
function patchZipEntry(zip, offset, value) {
  const bytes = Buffer.from(zip);
  bytes.writeUInt32LE(value, bytes.lastIndexOf("PK\x01\x02") + offset);
  return bytes;
}
const CRC_OFFSET = 16;
const SIZE_OFFSET = 24;

/** Encodes a checkpoint whose Zip64 end record declares `entryCount` entries. */
function encodeZip64(entryCount) {
  const zip = Buffer.from(encodeZipCheckpoint(weights));
  const endRecords = Buffer.alloc(76);
  endRecords.write("PK\x06\x06");
  endRecords.writeUInt32LE(entryCount, 32);
  endRecords.writeUInt32LE(zip.readUInt32LE(zip.length - 6), 48);
  endRecords.write("PK\x06\x07", 56);
  endRecords.writeUInt32LE(zip.length - 22, 64);
  return Buffer.concat([zip.subarray(0, -22), endRecords, zip.subarray(-22)]);
}

function encodeRepeatedDictionary() {
  const items = Object.fromEntries(Array.from({ length: 1000 }, (_, index) => [index, null]));
  const firstCopy = encodePickle(rawOpcodes`${encodeGlobal("collections.Counter")}q\0${[items]}q\x01`).toString(
    "latin1",
    2,
  );
  return encodeOpcodes(firstCopy.slice(0, -1) + "h\0h\x01R".repeat(1000));
}

const encodePadding = (bytes) => encodeMatMatrix("padding", 5, [1, 1], encodeMatElement(2, Buffer.alloc(bytes)));

test.each([
  ["a pickle with millions of opcodes", readPickle, () => encodeOpcodes("\x80\x02".repeat(5e6)), /5 million values/],
  ["a dictionary that is copied 1,000 times", readPickle, encodeRepeatedDictionary, /expands to over 65 MiB/],
  [
    "an oversized integer",
    readPickle,
    () => encodeOpcodes(`\x8b\0\x02\0\0${"7".repeat(512)}`),
    /integer of over 256 bytes/,
  ],
  [
    "a MATLAB decompression bomb",
    readMat,
    () => encodeMatFile(compressElement(encodePadding(80 * MIB))),
    /expands to over 72 MiB/,
  ],
  [
    "millions of structs",
    readMat,
    () => encodeMatFile(encodePadding(16 * MIB), encodeStructs("a", [6e6, 1], [])),
    /5 million values/,
  ],
  [
    "a zip bomb",
    readPth,
    () => patchZipEntry(encodeZipCheckpoint(weights, {}, 6), SIZE_OFFSET, 2 ** 31),
    /expands to over 64 MiB/,
  ],
  [
    "a zip that understates a size",
    readPth,
    () => patchZipEntry(encodeZipCheckpoint(weights, {}, 6), SIZE_OFFSET, 4),
    /cannot be decompressed/,
  ],
  ["a zip of billions of entries", readPth, () => encodeZip64(4e9), /over 100,000 files/],
  [
    "a header of millions of values",
    readSafetensors,
    () => encodeRawSafetensors(`{"a":${"[".repeat(6e6)}`),
    /5 million values/,
  ],
  [
    "a shape with a million invalid sizes",
    readSafetensors,
    () =>
      encodeRawSafetensors(JSON.stringify({ a: { dtype: "U8", shape: Array(1e6).fill(""), data_offsets: [0, 0] } })),
    /"a" is malformed/,
  ],
])("the readers reject %s", (_, read, createBytes, expectedMessage) =>
  expectReadError(read, createBytes(), expectedMessage),
);

test.each([
  ["compressed", () => encodeZipCheckpoint(weights, { empty: new Uint8Array() }, 6)],
  ["in the Zip64 format", () => encodeZip64(2)],
  ["saved without checksums", () => patchZipEntry(encodeZipCheckpoint(weights), CRC_OFFSET, 0)],
])("parsePth reads a zip that is %s", async (_, createBytes) => {
  expect([...(await readPth(writeTempFile(createBytes()))).weight.data]).toEqual([0, 1, 2, 3, 4, 5]);
});

test("parsePth detects one flipped bit in a checkpoint's weights", () => {
  const bytes = Buffer.from(encodeZipCheckpoint(weights));
  bytes[bytes.indexOf(Buffer.from(Float32Array.of(4, 5).buffer))] ^= 1;
  return expectReadError(readPth, bytes, /fails its checksum/);
});

test("parsePth never resolves a path in a checkpoint against the file system", async () => {
  const storage = rawOpcodes`${["storage", encodeGlobal("torch.ByteStorage"), "../sibling", "cpu", 1]}Q`;
  const traversingTensor = encodeCall("torch._utils._rebuild_tensor_v2", storage, 0, [1], [1]);
  const path = writeTempFile(encodeZipCheckpoint(traversingTensor, { "../written": Uint8Array.of(1) }));
  writeFileSync(join(dirname(path), "sibling"), "x");
  await expect(readPth(path)).rejects.toThrow(/data of a tensor is missing/);
  expect(readdirSync(dirname(path))).toEqual(["input.bin", "sibling"]);
});
