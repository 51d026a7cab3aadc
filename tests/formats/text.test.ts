import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { readJson, readText, readYaml } from "../../src/formats/text.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { expectReadError, writeTempFile } from "./support.js";

test("readJson decodes a character that spans a chunk boundary", async () => {
  const path = join(createTempDirectory(), "long.json");
  const prefix = `[1,${" ".repeat(2 ** 24 - 5)}"é",`;
  writeFileSync(path, `${prefix}2]`);
  expect(await readJson(path)).toEqual([1, "é", 2]);
  writeFileSync(path, `${prefix}2`);
  await expect(readJson(path)).rejects.toThrow(`${path}: this is not valid JSON`);
});

test("readJson rejects JSON that is truncated at any offset", async () => {
  const json = '{"a": [{"b": [1, 0], "c": {}}, [0]], "d": "e"}';
  expect(await readJson(writeTempFile(json))).toEqual(JSON.parse(json));
  for (let end = 0; end < json.length; end++) await expectReadError(readJson, json.slice(0, end), /not valid JSON/);
});

test.each([readText, readJson, readYaml])("%o rejects invalid UTF-8, and names its line", async (read) => {
  const windows1251Text = Buffer.from('[\n"\xe1\xe5\xe3",\n"\xf8\xe0\xe3"]', "latin1");
  await expectReadError(read, windows1251Text, /not UTF-8 text \(line 2\)\. Save it as UTF-8/);
  await expectReadError(read, Buffer.from("[\n\né").subarray(0, -1), /not UTF-8 text \(line 3\)/);
  await expectReadError(read, Buffer.from("[1]", "utf16le"), /not UTF-8 text \(line 1\)/);
});

test("readText removes a byte order mark, and keeps an encoded replacement character", async () => {
  expect(await readText(writeTempFile("\uFEFFбег \uFFFD"))).toBe("бег \uFFFD");
});
