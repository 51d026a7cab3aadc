import * as z from "zod";
import { createFileMetadata, parseFileHeader } from "../core/file-metadata.js";
import { type DType, getByteView, type NdArray } from "../core/ndarray.js";
import { validateWithSchema } from "../core/validate.js";
import { copyBytesToArray, shapeSchema, sizeSchema } from "./arrays.js";
import {
  ByteReader,
  createCorruptFileError,
  FormatError,
  hasSignature,
  MemoryBudget,
  parseWithSchema,
  readBinary,
  WRONG_FILE_HINT,
} from "./binary.js";
import { writeAtomically } from "./files.js";

interface TensorFile {
  tensors: Record<string, NdArray>;
  metadata: Record<string, string>;
}

/** The official safetensors library has the same limit. */
const MAX_HEADER_BYTES = 100_000_000;

const CODES_BY_DTYPE: Record<DType, string> = {
  float64: "F64",
  float32: "F32",
  float16: "F16",
  bfloat16: "BF16",
  int64: "I64",
  int32: "I32",
  int16: "I16",
  int8: "I8",
  uint8: "U8",
  bool: "BOOL",
};
const DTYPES_BY_CODE = new Map(Object.entries(CODES_BY_DTYPE).map(([dtype, code]) => [code, dtype as DType]));

const metadataSchema = z.record(z.string(), z.string()).nullish();
const entrySchema = z.object({
  dtype: z.string(),
  shape: shapeSchema,
  data_offsets: z.tuple([sizeSchema, sizeSchema]),
});
type HeaderEntry = z.infer<typeof entrySchema>;

export function readSafetensors(path: string): Promise<TensorFile> {
  return readBinary(path, "a safetensors file", parseSafetensors);
}

/** The format has no magic number, but the header's 64-bit length is followed by its opening brace. */
export function isSafetensors(bytes: Buffer): boolean {
  return hasSignature(bytes, "\0\0\0\0{", 4);
}

export function parseSafetensors(bytes: Buffer): TensorFile {
  if (!isSafetensors(bytes)) throw new FormatError(`it is in another format. ${WRONG_FILE_HINT}`);
  const reader = new ByteReader(bytes);
  const { __metadata__, ...rawEntries } = readHeader(reader, new MemoryBudget(bytes));
  const entries = Object.entries(rawEntries)
    .map(([name, entry]) => ({ name, ...parseWithSchema(entrySchema, entry, `the entry for "${name}"`) }))
    .sort(({ data_offsets: a }, { data_offsets: b }) => a[0] - b[0] || a[1] - b[1]);

  // The tensors must cover the data section without gaps or overlaps, so their total size never exceeds the file's.
  const dataByteCount = reader.remainingBytes;
  const tensors = entries.map(({ name, dtype, shape, data_offsets: [start, end] }) => {
    if (start !== dataByteCount - reader.remainingBytes || end < start) {
      throw createCorruptFileError(`"${name}" has invalid data_offsets [${start}, ${end}]`);
    }
    return [name, copyBytesToArray(parseDtype(dtype, name), shape, reader.readBytes(end - start))];
  });
  if (reader.remainingBytes > 0) throw createCorruptFileError(`${reader.remainingBytes} bytes follow its last tensor`);
  const metadata = parseWithSchema(metadataSchema, __metadata__, "its metadata") ?? {};
  return { tensors: Object.fromEntries(tensors), metadata };
}

function readHeader(reader: ByteReader, budget: MemoryBudget): Record<string, unknown> {
  const byteCount = reader.readUint64();
  if (byteCount > MAX_HEADER_BYTES) {
    throw createCorruptFileError(`its header exceeds the limit of ${MAX_HEADER_BYTES / 1e6} MB`);
  }
  const json = reader.readBytes(byteCount);
  // A JSON value follows each of these delimiters, so counting them bounds the number of values before parsing.
  for (const delimiter of Buffer.from("[{,")) {
    for (let index = json.indexOf(delimiter); index >= 0; index = json.indexOf(delimiter, index + 1)) {
      budget.reserveValues(1);
    }
  }
  try {
    return JSON.parse(json.toString());
  } catch {
    throw createCorruptFileError("its header is not valid JSON");
  }
}

function parseDtype(code: string, tensorName: string): DType {
  const dtype = DTYPES_BY_CODE.get(code);
  if (!dtype) throw new FormatError(`"${tensorName}" has the unsupported type ${code}. Save it as F32`);
  return dtype;
}

/** Returns the file's contents as chunks. The bytes do not depend on the key order of `tensors` or `metadata`. */
export function encodeSafetensors({ tensors, metadata }: TensorFile): Uint8Array[] {
  // Padding the header to 8 bytes and writing the widest dtypes first aligns every tensor for memory mapping.
  const sortedTensors = getSortedEntries(tensors).sort(
    ([, a], [, b]) => b.data.BYTES_PER_ELEMENT - a.data.BYTES_PER_ELEMENT,
  );
  let end = 0;
  const entries = sortedTensors.map(([name, { dtype, shape, data }]): [string, HeaderEntry] => {
    const start = end;
    end += data.byteLength;
    return [name, { dtype: CODES_BY_DTYPE[dtype], shape: [...shape], data_offsets: [start, end] }];
  });
  const header = { __metadata__: Object.fromEntries(getSortedEntries(metadata)), ...Object.fromEntries(entries) };
  return [encodeHeader(header), ...sortedTensors.map(([, array]) => getByteView(array))];
}

export async function writeSafetensors(path: string, file: TensorFile, mode?: number): Promise<void> {
  await writeAtomically(path, encodeSafetensors(file), mode);
}

function encodeHeader(header: object): Buffer {
  const json = JSON.stringify(header);
  const paddedLength = Math.ceil(Buffer.byteLength(json) / 8) * 8;
  const bytes = Buffer.alloc(8 + paddedLength, " ");
  bytes.writeBigUInt64LE(BigInt(paddedLength));
  bytes.write(json, 8);
  return bytes;
}

function getSortedEntries<T>(record: Record<string, T>): [string, T][] {
  return Object.entries(record).sort(([a], [b]) => (a < b ? -1 : 1));
}

/** One of lissom's file formats: a safetensors file with a versioned JSON header in its metadata. */
export class VersionedFileFormat<HeaderSchema extends z.ZodType> {
  constructor(
    private readonly kind: string,
    private readonly headerSchema: HeaderSchema,
    /** The permissions of the files that `write` creates. */
    private readonly mode?: number,
  ) {}

  write(path: string, header: z.input<HeaderSchema>, tensors: Record<string, NdArray>): Promise<void> {
    return writeSafetensors(path, { tensors, metadata: createFileMetadata(this.kind, header) }, this.mode);
  }

  /** Returns undefined for a safetensors file that another program wrote. */
  async read(path: string): Promise<{ header: z.output<HeaderSchema>; tensors: Record<string, NdArray> } | undefined> {
    const { tensors, metadata } = await readSafetensors(path);
    const header = parseFileHeader(metadata, this.kind, path);
    if (header === undefined) return undefined;
    return { header: validateWithSchema(this.headerSchema, header, path), tensors };
  }
}
