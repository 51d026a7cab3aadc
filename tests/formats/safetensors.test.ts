import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { createFloat32Array, TYPED_ARRAY_BY_DTYPE } from "../../src/core/ndarray.js";
import { readSafetensors, writeSafetensors } from "../../src/formats/safetensors.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { encodeRawSafetensors, expectReadError, writeTempFile } from "./support.js";

async function writeTempSafetensors(tensors, metadata = {}) {
  const path = join(createTempDirectory(), "model.safetensors");
  await writeSafetensors(path, { tensors, metadata });
  return path;
}

const createEntry = (dtype, shape, start, end) => ({ dtype, shape, data_offsets: [start, end] });

describe("safetensors", () => {
  test("round-trips every dtype, scalars, empty arrays, views and metadata", async () => {
    const arraysByDtype = Object.entries(TYPED_ARRAY_BY_DTYPE).map(([dtype, ArrayType]) => {
      const data = ArrayType.from([1, 0, 1], dtype === "int64" ? BigInt : Number);
      return [dtype, { dtype, shape: [3, 1], data }];
    });
    const tensors = {
      ...Object.fromEntries(arraysByDtype),
      scalar: createFloat32Array([2.5], []),
      empty: createFloat32Array([], [0, 3]),
      view: { dtype: "int32", shape: [2], data: Int32Array.of(1, 2, 3, 4).subarray(1, 3) },
    };
    const metadata = { joint: "épaule" };
    expect(await readSafetensors(await writeTempSafetensors(tensors, metadata))).toEqual({ tensors, metadata });
  });

  test("writes a padded header, then the widest elements first", async () => {
    const path = await writeTempSafetensors({
      a: { dtype: "uint8", shape: [1], data: Uint8Array.of(7) },
      b: createFloat32Array([1]),
    });
    const header = JSON.stringify({
      __metadata__: {},
      b: createEntry("F32", [1], 0, 4),
      a: createEntry("U8", [1], 4, 5),
    });
    expect(readFileSync(path)).toEqual(encodeRawSafetensors(header.padEnd(128), Uint8Array.of(0, 0, 0x80, 0x3f, 7)));
  });

  test("writes the same bytes for any key order", async () => {
    const [a, b] = [createFloat32Array([1]), createFloat32Array([2])];
    const paths = [
      await writeTempSafetensors({ a, b }, { x: "1", y: "2" }),
      await writeTempSafetensors({ b, a }, { y: "2", x: "1" }),
    ];
    expect(readFileSync(paths[0])).toEqual(readFileSync(paths[1]));
  });

  test("reads unaligned data with no metadata", async () => {
    const path = writeTempFile(
      encodeRawSafetensors(`${JSON.stringify({ a: createEntry("F32", [1], 0, 4) })} `, Uint8Array.of(0, 0, 0x80, 0x3f)),
    );
    expect(await readSafetensors(path)).toEqual({ tensors: { a: createFloat32Array([1]) }, metadata: {} });
  });

  test.each([
    [{ a: createEntry("F32", [1e9], 0, 4e9) }, /is truncated/],
    [{ a: createEntry("F32", [2], 0, 4) }, /4 bytes do not match/],
    [{ a: createEntry("F32", [-1], 0, 4) }, /"a" is malformed/],
    [{ a: createEntry("F32", [1], 0, 4), b: createEntry("F32", [1], 0, 4) }, /"b" has invalid data_offsets/],
    [{ a: createEntry("U8", [1], 0, 1) }, /3 bytes follow/],
    [{ a: createEntry("F8_E4M3", [4], 0, 4) }, /unsupported type F8_E4M3/],
  ])("rejectsthe header %j", (header, expectedMessage) =>
    expectReadError(readSafetensors, encodeRawSafetensors(JSON.stringify(header), new Uint8Array(4)), expectedMessage),
  );

  test("rejectsa header over the limit", () =>
    expectReadError(readSafetensors, encodeRawSafetensors("{}", undefined, 2e8), /limit of 100 MB/));
});
