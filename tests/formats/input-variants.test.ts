import { join } from "node:path";
import { expect, test } from "vitest";
import { readJson, readYaml } from "../../src/formats/text.js";
import { readClassFile } from "../../src/tasks/action/datasets/class-file.js";
import { scoreActionPredictions } from "../../src/tasks/action/evaluate.js";
import { scoreGaitPredictions } from "../../src/tasks/gait/evaluate.js";
import { resolvePartition } from "../../src/tasks/gait/splits.js";
import { openPoseDataset } from "../../src/tasks/pose/datasets/open.js";
import { readPersonBoxes, readPoseDetections } from "../../src/tasks/pose/datasets/predictions.js";
import { resolveSkeleton } from "../../src/tasks/pose/datasets/skeletons.js";
import { readInputBoxes } from "../../src/tasks/pose/predict/boxes.js";
import { createBlankJpeg, createCocoAnnotation, createCocoFile, writeTempFiles } from "../support/pose-data.js";

const writeInputFile = (content) => join(writeTempFiles({ file: content }), "file");

test("readJson converts NaN and Infinity to null, except within strings", async () => {
  expect(await readJson(writeInputFile('[NaN, -Infinity, {"a \\" NaN, b": 1}]'))).toEqual([
    null,
    null,
    { 'a " NaN, b': 1 },
  ]);
});

test("readYaml accepts CR line endings", async () => {
  expect(await readYaml(writeInputFile("a: 1\rb: [2]\r"))).toEqual({ a: 1, b: [2] });
});

test.each([
  [readJson, "", /JSON: the file is empty\.$/],
  [readJson, '[\n"left",\n]', /JSON: .*"left", \]/],
  [readYaml, "a:\n\tb: 1", /Tabs are not allowed .* line 2, column 1\.$/],
])("syntax error %# is reported in one line", (read, text, message) =>
  expect(read(writeInputFile(text))).rejects.toThrow(message),
);

const stringifyWithQuotedNumbers = (content) =>
  JSON.stringify(content, (_, value) => (typeof value === "number" ? String(value) : value));

test.each([
  [
    "boxes",
    readInputBoxes,
    createCocoFile({ annotations: [0, 1].map((iscrowd) => createCocoAnnotation({ iscrowd })) }),
  ],
  ["detections", readPersonBoxes, [createCocoAnnotation({ score: 0.5 })]],
  ["results", (file) => readPoseDetections(file, 3), [createCocoAnnotation({ score: 0.5 })]],
])("the reader of %s accepts quoted numbers", async (_, read, content) => {
  const expected = await read(writeInputFile(content));
  expect([expected.length, await read(writeInputFile(stringifyWithQuotedNumbers(content)))]).toEqual([1, expected]);
});

test("an empty skeleton file is rejected with a description of its format", () =>
  expect(resolveSkeleton(writeInputFile(""))).rejects.toThrow("expected a list of joints"));

test("gait scoring normalizes Unicode and separators in paths, and rejects conflicting embeddings", async () => {
  const sequences = ["Jose\u0301/a", "Jose\u0301/b", "bo/a", "bo/b"];
  const data = [writeTempFiles(Object.fromEntries(sequences.map((sequence) => [`${sequence}/1.png`, ""])))];
  const results = sequences.map((sequence) => ({
    input: sequence.normalize().replace("/", "\\"),
    embedding: [[sequence.length]],
  }));
  const scoreResults = (...extraResults) =>
    scoreGaitPredictions({ data }, writeInputFile({ results: [...results, ...extraResults] }), {
      hardware: { device: "cpu" },
      notify() {},
    });
  expect((await scoreResults(results[0])).metrics.rank1).toBe(100);
  await expect(scoreResults({ input: "bo/a", embedding: [[0]] })).rejects.toThrow("bo/a has two different embeddings");
});

test("openPoseDataset accepts quoted numbers in COCO annotations", async () => {
  async function read(labels) {
    const { skeleton, splits } = await openPoseDataset(
      writeTempFiles({ "a.jpg": await createBlankJpeg(200, 100), "a.json": labels }),
    );
    return [skeleton, (await splits.train()).people.map(({ box, joints }) => [box, joints])];
  }
  expect(await read(stringifyWithQuotedNumbers(createCocoFile()))).toEqual(await read(createCocoFile()));
});

test("a gait partition matches subject directories in any Unicode normalization form", async () => {
  const sequences = ["Jose\u0301", "bo"].map((person) => ({ person }));
  const partition = writeInputFile({ TRAIN_SET: ["bo"], TEST_SET: ["Jos\u00e9"] });
  expect((await resolvePartition({ partition }, sequences, () => {})).test).toEqual(["Jose\u0301"]);
});

test("action scoring normalizes clip paths and class names", async () => {
  const directory = writeTempFiles({ "sit down/e\u0301.mp4": "", "sit down/a.mp4": "", "run/b.mp4": "" });
  const createResult = (input, name) => ({ input, classes: [{ name, score: 1 }] });
  const results = [
    createResult("\u00e9.mp4", "sit down"),
    createResult("a.mp4", "Sit down "),
    createResult("run\\b.mp4", "run"),
  ];
  expect(
    (await scoreActionPredictions({ data: [directory] }, writeInputFile({ results }), () => {})).metrics.top1,
  ).toBe(100);
});

test("a result's box may be empty, but not invalid", async () => {
  const readResult = (bbox) => readPoseDetections(writeInputFile([createCocoAnnotation({ bbox, score: 1 })]), 3);
  expect(await readResult([])).toHaveLength(1);
  await expect(readResult([null, 0, 9, 9])).rejects.toThrow(/bbox/);
});

test.each(["sit,1E+00\nrun,2.0\nTotal,3", "1E+00;sit\n2.0;run"])("the class file %j has two classes", async (text) =>
  expect(await readClassFile(writeInputFile(text))).toMatchObject({ names: ["sit", "run"], ids: [1, 2] }),
);

test("a class file with a third column is rejected, instead of being read as names", () =>
  expect(readClassFile(writeInputFile("sit,1,checked\nrun,2,checked"))).rejects.toThrow(/line 1: .* no other columns/));
