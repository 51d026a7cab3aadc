import { zipSync } from "fflate";

/** Pickle opcodes as Latin-1 text, which `encodeValue` emits verbatim. */
class RawOpcodes {
  constructor(readonly text) {}
}

const toLatin1 = (array) => Buffer.from(array.buffer, array.byteOffset, array.byteLength).toString("latin1");
const encodeInt32 = (value) => toLatin1(Int32Array.of(value));
const encodeWithLength = (bytes) => encodeInt32(bytes.byteLength) + toLatin1(bytes);

function encodeValue(value) {
  if (value instanceof RawOpcodes) return value.text;
  if (value === null) return "N";
  if (typeof value === "boolean") return value ? "\x88" : "\x89";
  if (typeof value === "number") return `J${encodeInt32(value)}`;
  if (typeof value === "string") return `X${encodeWithLength(Buffer.from(value))}`;
  if (ArrayBuffer.isView(value)) return `B${encodeWithLength(value)}`;
  if (Array.isArray(value)) return `(${value.map(encodeValue).join("")}t`;
  return `}(${Object.entries(value).flat().map(encodeValue).join("")}u`;
}

/** A template tag: the literal text is opcodes, and each interpolated value is encoded. */
export const rawOpcodes = (texts, ...values) => new RawOpcodes(String.raw({ raw: texts }, ...values.map(encodeValue)));
export const encodeGlobal = (name) => new RawOpcodes(`c${name.replace(/\.(\w+)$/, "\n$1")}\n`);
export const encodeCall = (name, ...args) => rawOpcodes`${encodeGlobal(name)}${args}R`;
export const encodePickle = (value) => Buffer.from(`\x80\x02${encodeValue(value)}.`, "latin1");

export const encodeNumpyDtype = (name, byteOrder = "<") =>
  rawOpcodes`${encodeCall("numpy.dtype", name)}${[3, byteOrder]}b`;

export function encodeNumpyArray(type, shape, data, isColumnMajor = false) {
  const emptyArray = encodeCall("numpy.core.multiarray._reconstruct", encodeGlobal("numpy.ndarray"), [0], "b");
  return rawOpcodes`${emptyArray}q\0${[1, shape, type, isColumnMajor, data]}b`;
}

/** The contents of the single storage in every checkpoint that this file encodes. */
const STORAGE_VALUES = Float32Array.of(0, 1, 2, 3, 4, 5);

export function encodeTensor(shape, strides, offset = 0, type = "torch.FloatStorage") {
  const storage = rawOpcodes`${["storage", encodeGlobal(type), "0", "cuda:0", STORAGE_VALUES.length]}Q`;
  return encodeCall("torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, false, {});
}

export function encodeZipCheckpoint(value, extraFiles = {}, compressionLevel = 0) {
  const files = { "data.pkl": encodePickle(value), "data/0": new Uint8Array(STORAGE_VALUES.buffer), ...extraFiles };
  const entries = Object.entries(files).map(([name, bytes]) => [`archive/${name}`, bytes]);
  return zipSync(Object.fromEntries(entries), { level: compressionLevel });
}

export function encodeLegacyCheckpoint(value) {
  const magic = rawOpcodes`\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19`;
  const storage = [BigInt64Array.of(BigInt(STORAGE_VALUES.length)), STORAGE_VALUES].map(({ buffer }) =>
    Buffer.from(buffer),
  );
  return Buffer.concat([...[magic, 1001, {}, value, ["0"]].map(encodePickle), ...storage]);
}
