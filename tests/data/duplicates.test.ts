import { symlinkSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { findDuplicateFiles } from "../../src/data/duplicates.js";
import { createFileTree } from "../tasks/action/datasets/dataset-fixtures.js";

test("findDuplicateFiles finds a file by its content, and a directory through a symlink", async () => {
  const root = createFileTree(["sequence/1.png", "other/1.png"], {
    original: "abc",
    copy: "abc",
    sameSize: "abd",
    longer: "abcd",
  });
  symlinkSync(join(root, "sequence"), join(root, "link"));
  const getPaths = (...names) => names.map((name) => join(root, name));
  const duplicates = await findDuplicateFiles(
    getPaths("original", "sequence"),
    getPaths("original", "copy", "sameSize", "longer", "link", "other"),
  );
  expect(duplicates).toEqual(new Set(getPaths("original", "copy", "link")));
});

test("findDuplicateFiles distinguishes large files that differ only in their last byte", async () => {
  const text = "x".repeat(50_000);
  const root = createFileTree([], { original: `${text}a`, copy: `${text}a`, sameSize: `${text}b` });
  const [original, copy, sameSize] = ["original", "copy", "sameSize"].map((name) => join(root, name));
  expect(await findDuplicateFiles([original], [copy, sameSize])).toEqual(new Set([copy]));
});
