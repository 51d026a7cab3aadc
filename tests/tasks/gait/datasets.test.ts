import { symlinkSync, writeFileSync } from "node:fs";
import { join, relative } from "node:path";
import { describe, expect, it } from "vitest";
import { UserError } from "../../../src/core/errors.js";
import { range } from "../../../src/core/math.js";
import { resolveSequenceFiles } from "../../../src/tasks/gait/datasets/files.js";
import { loadGaitDatasets, openGaitDataset } from "../../../src/tasks/gait/datasets/open.js";
import { createBalancedBatchSampler } from "../../../src/tasks/gait/loader.js";
import { listInputPaths, listLabelledInputs } from "../../../src/tasks/gait/predict/inputs.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import { createFileTree } from "./sequence-fixtures.js";

const toFramePaths = (...directories) => directories.map((directory) => `${directory}/1.png`);

async function readLabels(paths) {
  const { walks } = await openGaitDataset(createFileTree(paths));
  return walks.map(({ person, condition, view }) => `${person}|${condition}|${view}`);
}

describe("openGaitDataset", () => {
  it("reads the person/condition/view layout in natural order", async () => {
    const paths = toFramePaths("10/nm-01/090", "2/nm-01/090", "2/bg-01/180", "2/bg-01/018");
    expect(await readLabels(paths)).toEqual(["2|bg-01|018", "2|bg-01|180", "2|nm-01|090", "10|nm-01|090"]);
  });

  it("parses views from sequence names such as 45_3", async () => {
    const paths = toFramePaths("a/00_2", "a/45_1", "b/00_1", "b/45_1");
    expect(await readLabels(paths)).toEqual(["a|1|45", "a|2|00", "b|1|00", "b|1|45"]);
  });

  it.each([
    ["one name has another form", ["a/00_1", "a/45_1", "b/00_1", "b/45_1", "b/extra"]],
    ["no two subjects have a common view", ["a/a_1", "a/a_2", "b/b_1", "b/b_2"]],
    ["there would be one view", ["a/walk_1", "a/walk_2", "b/walk_1"]],
  ])("parses no views if %s", async (_, directories) => {
    expect(await readLabels(toFramePaths(...directories))).toEqual(
      directories.map((directory) => `${directory.replace("/", "|")}|`),
    );
  });

  it("reads OpenGait's pickles, with one modality or several", async () => {
    const paths = ["1/nm/000/000.pkl", "2/nm/000/0_heatmap.pkl", "2/nm/000/1_sil.pkl"];
    expect(await readLabels(paths)).toEqual(["1|nm|000", "2|nm|000"]);
  });

  it("treats sibling .pkl files as separate sequences", async () => {
    const paths = ["silvia/silvia-1.pkl", "silvia/silvia-2.pkl", "tom/out.PKL"];
    expect(await readLabels(paths)).toEqual(["silvia|silvia-1|", "silvia|silvia-2|", "tom|out|"]);
  });

  it("ignores hidden files, text files and preview images", async () => {
    const ignoredPaths = [
      ".git/x/1.png",
      "__MACOSX/a/w/1.png",
      "a/empty/._1.png",
      "a/face.jpg",
      "README.txt",
      "all.png",
    ];
    expect(await readLabels([...ignoredPaths, "a/w/1.PNG", "Zoë (2)/w 1/1.jpg"])).toEqual(["a|w|", "Zoë (2)|w 1|"]);
  });

  it("follows symbolic links, and skips cycles and broken links", async () => {
    const root = createFileTree(toFramePaths("a/w"));
    symlinkSync(createFileTree(toFramePaths("w")), join(root, "b"));
    symlinkSync(root, join(root, "a/up"));
    symlinkSync(join(root, "gone"), join(root, "c"));
    expect((await openGaitDataset(root)).walks.map(({ person }) => person)).toEqual(["a", "b"]);
  });

  it.each([
    [["data.tar.gz"], "data.tar.gz", /this is an archive. Extract it/],
    [["001.tar.gz"], "", /archives such as 001.tar.gz/],
    [["a/walk.mp4"], "", /found no gait sequences/],
    [["1.png"], "1.png", /this file is not a gait sequence/],
    [[], "absent", /no such file or directory/],
    [["1.png"], "", /a single sequence, not a dataset/],
    [toFramePaths("w1", "w2"), "", /Pass the directory that has one subdirectory per subject/],
    [toFramePaths("set/a/w", "set/b/w"), "", /all sequences are in .*set\. If its subdirectories are the subjects/],
    [toFramePaths("train/a/w", "test/b/w"), "", /test, train are splits, not subjects/],
    [toFramePaths("a/b/c/d", "e/f/g/h"), "", /4 levels deep/],
    [toFramePaths("a/w", "b/w", "c/w/deeper"), "", /but not .*c.w.deeper/],
  ])("rejects the layout %j with a specific error", async (paths, subpath, message) => {
    const datasetPromise = openGaitDataset(join(createFileTree(paths), subpath));
    await expect(datasetPromise).rejects.toThrow(message);
    await expect(datasetPromise).rejects.toBeInstanceOf(UserError);
  });
});

it("listInputPaths lists sequences at any depth, including the path itself", async () => {
  const root = createFileTree([...toFramePaths("w10", "w2", "x/y/z/w"), "loose/a.pkl", "loose/b.pkl"]);
  const listRelativePaths = async (subpath) =>
    (await listInputPaths(join(root, subpath))).map((path) => relative(root, path));
  expect(await listRelativePaths("")).toEqual(["loose/a.pkl", "loose/b.pkl", "w2", "w10", "x/y/z/w"]);
  expect([await listRelativePaths("w2"), await listRelativePaths("loose/a.pkl")]).toEqual([["w2"], ["loose/a.pkl"]]);
});

it.each([
  [["10.png", "2.png", "._2.png", "keypoints.json"], ["2.png", "10.png"], "keypoints.json"],
  [["1.png", "joints.pkl"], ["1.png"], "joints.pkl"],
  [["0_heatmap.pkl", "1_sil.pkl", "keypoints.json", "preview.png"], ["1_sil.pkl"], "0_heatmap.pkl"],
  [
    ["03-0-Camera-Pose.pkl", "05-0-Sils_raw.pkl", "06-0-Sils_aligned.pkl"],
    ["06-0-Sils_aligned.pkl"],
    "03-0-Camera-Pose.pkl",
  ],
  [["0-aligned-rgbs.pkl", "0-aligned-sils.pkl", "0-sils.pkl"], ["0-aligned-sils.pkl"], undefined],
])("resolveSequenceFiles selects the silhouette and skeleton files among %j", async (names, silhouettes, skeletons) => {
  const directory = createFileTree(names);
  const toFullPath = (name) => name && join(directory, name);
  expect(await resolveSequenceFiles(directory)).toEqual({
    silhouettes: silhouettes.map(toFullPath),
    skeletons: toFullPath(skeletons),
  });
});

describe("createBalancedBatchSampler", () => {
  const sequenceCounts = { a: 1, b: 3, c: 4, d: 6 };
  const sequences = Object.entries(sequenceCounts).flatMap(([person, count]) =>
    range(count).map((n) => ({ person, path: person + n })),
  );

  it("groups distinct subjects, and repeats a sequence only for a subject that has too few", () => {
    const batches = range(50).map(createBalancedBatchSampler(sequences, 2, 3, 0));
    for (const batch of batches) {
      expect(batch.map(({ person }) => person).join("")).toMatch(/^(.)\1\1(?!\1)(.)\2\2$/);
      expect(new Set(batch).size).toBe(batch.some(({ person }) => person === "a") ? 4 : 6);
    }
    expect(new Set(batches.flat()).size).toBe(sequences.length);
  });

  it("depends only on the seed and the step", () => {
    const batches = range(8).map(createBalancedBatchSampler(sequences, 3, 2, 5));
    expect(createBalancedBatchSampler(sequences, 3, 2, 5)(7)).toEqual(batches[7]);
    expect(createBalancedBatchSampler(sequences, 3, 2, 6)(7)).not.toEqual(batches[7]);
  });

  it("rejects a batch with more subjects than the dataset has", () => {
    expect(() => createBalancedBatchSampler(sequences, 5, 2, 0)).toThrow(/requires 5 subjects .* has only 4/);
  });
});

it("listLabelledInputs includes videos, except the source videos of silhouette sequences", async () => {
  const root = createFileTree([
    "ann/a/1.png",
    "ann/a.mp4",
    "ann/b/1.png",
    "ann/b/2.png",
    "ann/b/3.png",
    "ann/b/camera.avi",
    "ann/c.mp4",
    "bo/a.MOV",
  ]);
  const labelledPaths = (await listLabelledInputs(root, () => {})).map(
    ({ person, path }) => `${person} ${relative(root, path)}`,
  );
  expect(labelledPaths).toEqual(["ann ann/a", "ann ann/b", "ann ann/c.mp4", "bo bo/a.MOV"]);
  expect((await listInputPaths(root)).map((path) => relative(root, path))).toEqual(
    labelledPaths.map((name) => name.split(" ")[1]),
  );
});

it("loadGaitDatasets validates the result of a custom dataset module", async () => {
  const path = join(createTempDirectory(), "custom.mjs");
  writeFileSync(path, `export default () => ({ layout: "Custom", walks: [{ path: "a", person: 7 }] });`);
  await expect(loadGaitDatasets([path], () => {})).rejects.toThrow(
    /custom\.mjs: "walks\[0\]\.person": expected string/,
  );
});
