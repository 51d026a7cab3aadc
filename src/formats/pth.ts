// A reader for the two file formats of `torch.save`: the zip format, and the legacy format before PyTorch 1.6.

import { crc32, inflateRawSync } from "node:zlib";
import { type Entry, fromBufferPromise } from "yauzl";
import * as z from "zod";
import { type DType, type NdArray, TYPED_ARRAY_BY_DTYPE } from "../core/ndarray.js";
import { copyBytesToArray, shapeSchema, sizeSchema, toContiguousArray, viewBytesAsArray } from "./arrays.js";
import {
  ByteReader,
  createCorruptFileError,
  FormatError,
  hasSignature,
  MemoryBudget,
  parseWithSchema,
  SIZE_LIMIT_HINT,
  toBuffer,
  WRONG_FILE_HINT,
} from "./binary.js";
import { isPickle, unpickle } from "./pickle.js";
import { isNdArray, Placeholder, type Rebuilders } from "./pickle-values.js";

/** Identifies a storage, the flat memory that tensors are views of. Its data is outside the pickle, under `key`. */
interface StorageId {
  key: string;
  dtype: DType;
  length: number;
  /** Before PyTorch 0.4, a storage could be a view into another storage, starting at this element. */
  offset: number;
}

export const SAVE_STATE_DICT_HINT = "Save the weights with torch.save(model.state_dict(), path)";

const ZIP_SIGNATURE = "PK\x03\x04";
const MAX_ZIP_ENTRY_COUNT = 100_000;
const LEGACY_MAGIC_NUMBER = 0x1950a86a20f9469cfc6cn;

const DTYPES_BY_STORAGE_CLASS = new Map<string, DType>([
  ["DoubleStorage", "float64"],
  ["FloatStorage", "float32"],
  ["HalfStorage", "float16"],
  ["BFloat16Storage", "bfloat16"],
  ["LongStorage", "int64"],
  ["IntStorage", "int32"],
  ["ShortStorage", "int16"],
  ["CharStorage", "int8"],
  ["ByteStorage", "uint8"],
  ["BoolStorage", "bool"],
]);

const storageViewSchema = z.tuple([z.unknown(), sizeSchema, sizeSchema]).nullish();
const storageIdSchema = z.tuple([
  z.literal("storage"),
  z.instanceof(Placeholder),
  z.string(),
  z.unknown(),
  sizeSchema,
  storageViewSchema,
]);
const tensorArgsSchema = z.tuple([z.custom<NdArray>(isNdArray), sizeSchema, shapeSchema, shapeSchema]);

const TORCH_REBUILDERS: Rebuilders = {
  "torch._utils._rebuild_tensor": rebuildTensor,
  "torch._utils._rebuild_tensor_v2": rebuildTensor,
  "torch._utils._rebuild_parameter": ([tensor]) => tensor,
  "torch._utils._rebuild_parameter_with_state": ([tensor]) => tensor,
  "torch._tensor._rebuild_from_type_v2": rebuildTensorSubclass,
};

/**
 * Returns the saved object as `readPickle` would, with each tensor as a row-major `NdArray`. Tensors that shared a
 * storage when they were saved may still share memory.
 */
export async function parsePth(bytes: Buffer): Promise<unknown> {
  if (hasSignature(bytes, ZIP_SIGNATURE)) return parseZipCheckpoint(bytes);
  if (isPickle(bytes)) return parseLegacyCheckpoint(bytes);
  throw new FormatError(`it is in another format. ${WRONG_FILE_HINT}`);
}

function parseStorageId(id: unknown): StorageId {
  const [, { name }, key, _device, length, view] = parseWithSchema(storageIdSchema, id, "a storage descriptor");
  const dtype = DTYPES_BY_STORAGE_CLASS.get(name.replace(/^torch\.(cuda\.)?/, ""));
  if (!dtype) throw new FormatError(`it contains tensors of an unsupported type (${name}). Save them as float32`);
  return { key, dtype, length, offset: view?.[1] ?? 0 };
}

function rebuildTensor(args: unknown[], budget: MemoryBudget): NdArray {
  const [storage, offset, shape, strides] = parseWithSchema(tensorArgsSchema, args.slice(0, 4), "a tensor");
  if (strides.length !== shape.length) throw createCorruptFileError("a tensor's strides do not match its shape");
  return toContiguousArray(storage, { shape, strides, offset }, budget);
}

/** A tensor of a subclass, or one with attributes, is pickled as a wrapper around the base tensor's call. */
function rebuildTensorSubclass([callable, type, args]: unknown[], budget: MemoryBudget): NdArray | Placeholder {
  const isStridedTensor = callable instanceof Placeholder && callable.name === "torch._utils._rebuild_tensor_v2";
  if (isStridedTensor && Array.isArray(args)) return rebuildTensor(args, budget);
  return new Placeholder("torch.Tensor", [type, args]);
}

/** The archive contains `data.pkl` and one file per storage. */
async function parseZipCheckpoint(bytes: Buffer): Promise<unknown> {
  const budget = new MemoryBudget(bytes);
  const entries = await extractZip(bytes, budget);
  // All entries are in one top-level directory, whose name varies.
  const files = new Map([...entries].map(([path, content]) => [path.slice(path.indexOf("/") + 1), content]));
  const pickle = files.get("data.pkl");
  if (!pickle)
    throw new FormatError("it is a zip archive without data.pkl. Extract it, and pass the checkpoint inside");
  if (files.has("constants.pkl")) throw new FormatError(`it is a TorchScript program. ${SAVE_STATE_DICT_HINT}`);
  if (hasSignature(files.get("byteorder") ?? Buffer.alloc(0), "big")) {
    throw new FormatError("it is big-endian. Load and save it again on a little-endian machine");
  }

  const loadPersistent = (id: unknown): NdArray => {
    const { key, dtype, length } = parseStorageId(id);
    const storageBytes = files.get(`data/${key}`);
    if (!storageBytes) throw createCorruptFileError("the data of a tensor is missing");
    return viewBytesAsArray(dtype, [length], storageBytes);
  };
  return unpickle(new ByteReader(pickle), budget, { rebuilders: TORCH_REBUILDERS, loadPersistent });
}

/** Extracts an archive in memory. Returns its files by path, each in a separate aligned buffer. */
async function extractZip(bytes: Buffer, budget: MemoryBudget): Promise<Map<string, Buffer>> {
  const files = new Map<string, Buffer>();
  try {
    const zip = await fromBufferPromise(bytes, { decodeStrings: false });
    if (zip.entryCount > MAX_ZIP_ENTRY_COUNT) {
      throw new FormatError(`its zip archive contains over 100,000 files. ${SIZE_LIMIT_HINT}`);
    }
    for await (const entry of zip.eachEntry()) {
      budget.reserveBytes(Math.max(entry.compressedSize, entry.uncompressedSize));
      const { fileDataStart } = await zip.readLocalFileHeaderPromise(entry, { minimal: true });
      const rawBytes = bytes.subarray(fileDataStart, fileDataStart + entry.compressedSize);
      files.set(entry.fileNameRaw.toString(), decompressEntry(rawBytes, entry));
    }
    return files;
  } catch (error) {
    if (error instanceof FormatError) throw error;
    throw createCorruptFileError("its zip archive is truncated or cannot be decompressed");
  }
}

function decompressEntry(rawBytes: Buffer, entry: Entry): Buffer {
  const isCompressed = entry.compressionMethod !== 0;
  const content = isCompressed ? inflateRawSync(rawBytes, { maxOutputLength: entry.uncompressedSize + 1 }) : rawBytes;
  // PyTorch writes 0 if checksum computation is disabled.
  if (entry.crc32 !== 0 && crc32(content) !== entry.crc32) {
    throw createCorruptFileError("an entry of its zip archive fails its checksum");
  }
  return toBuffer(new Uint8Array(content));
}

/** The file contains three header pickles, the checkpoint's pickle, and then the storages. */
function parseLegacyCheckpoint(bytes: Buffer): unknown {
  const budget = new MemoryBudget(bytes);
  const reader = new ByteReader(bytes);
  if (unpickle(reader, budget) !== LEGACY_MAGIC_NUMBER) {
    throw new FormatError(`it is a plain pickle, not a PyTorch checkpoint. ${SAVE_STATE_DICT_HINT}`);
  }
  unpickle(reader, budget); // Skips the format version, which never changed.
  unpickle(reader, budget); // Skips the sizes of the writer's C types, which are unused.
  const pickle = bytes.subarray(bytes.length - reader.remainingBytes);

  // The pickle is read twice: only it has the storages' dtypes, and its tensors need the storages' data.
  const storages = readStorages(reader, readStorageDtypes(reader, budget), budget);
  const loadPersistent = (id: unknown): NdArray | undefined => {
    if (isClassSourceId(id)) return undefined;
    const { key, length, offset } = parseStorageId(id);
    const storage = storages.get(key);
    if (!storage || offset > length) throw createCorruptFileError("the data of a tensor is missing");
    return toContiguousArray(storage, { shape: [length - offset], strides: [1], offset }, budget);
  };
  return unpickle(new ByteReader(pickle), budget, { rebuilders: TORCH_REBUILDERS, loadPersistent });
}

function readStorageDtypes(reader: ByteReader, budget: MemoryBudget): Map<string, DType> {
  const dtypes = new Map<string, DType>();
  const loadPersistent = (id: unknown): void => {
    if (isClassSourceId(id)) return;
    const { key, dtype } = parseStorageId(id);
    dtypes.set(key, dtype);
  };
  unpickle(reader, budget, { loadPersistent });
  return dtypes;
}

function readStorages(reader: ByteReader, dtypes: Map<string, DType>, budget: MemoryBudget): Map<string, NdArray> {
  const storages = new Map<string, NdArray>();
  for (const key of parseWithSchema(z.array(z.string()), unpickle(reader, budget), "the list of storages")) {
    const dtype = dtypes.get(key);
    if (!dtype) throw createCorruptFileError("it lists a storage that no tensor uses");
    const length = reader.readUint64();
    const storageBytes = reader.readBytes(length * TYPED_ARRAY_BY_DTYPE[dtype].BYTES_PER_ELEMENT);
    storages.set(key, copyBytesToArray(dtype, [length], storageBytes));
  }
  return storages;
}

/** A pickled `nn.Module` stores the source code of its classes under persistent IDs, like storages. */
function isClassSourceId(id: unknown): boolean {
  return Array.isArray(id) && id[0] === "module";
}
