import { join } from "node:path";
import { expect, test } from "vitest";
import { readClassFile } from "../../../../src/tasks/action/datasets/class-file.js";
import { findClassIndices } from "../../../../src/tasks/action/datasets/class-names.js";
import { createFileTree } from "./dataset-fixtures.js";

const readClasses = (text, isStrict) => readClassFile(join(createFileTree([], { classes: text }), "classes"), isStrict);

test.each([
  "id,name\n0,run\n1,sit down",
  'sep=;\n"label";"class_id"\n"run";"0"\n"sit down";"1"',
  "run,0.0,\nsit down,1.0,\n,,",
])("readClassFile reads the spreadsheet export %j", async (text) => {
  expect(await readClasses(text)).toMatchObject({ names: ["run", "sit down"], ids: [0, 1] });
});

test("readClassFile rejects a title above numbered lines, except for a saved run", async () => {
  const text = "My classes\n0 run\n1 sit";
  await expect(readClasses(text)).rejects.toThrow('line 1: "My classes" has no class number');
  expect((await readClasses(text, false)).names).toEqual(text.split("\n"));
});

test("readClassFile distinguishes a repeated name from a numbered one", async () => {
  expect(await readClasses("3 turn\n1 leap\n2 turn")).toMatchObject({
    names: ["leap", "turn", "turn (2)"],
    ids: [1, 2, 3],
  });
  expect((await readClasses("pose 1\npose 2\nrest")).names).toEqual(["pose 1", "pose 2", "rest"]);
});

test("readClassFile keeps a first class that resembles a heading", async () => {
  expect((await readClasses("index\nthumb")).names).toEqual(["index", "thumb"]);
});

test("findClassIndices ignores a trailing period and full-width letters", () => {
  expect(findClassIndices(["Sit down.", "ｒｕｎ", "hop"], ["run", "sit_down"])).toEqual([1, 0, -1]);
});
