import { join, relative } from "node:path";
import { describe, expect, test } from "vitest";
import { listFrameFiles, listVideoPaths } from "../../../../src/tasks/action/datasets/files.js";
import { getSharedPath, hasSharedData } from "../../../support/shared.js";
import { createFileTree, loadDatasetSummary } from "./dataset-fixtures.js";

describe("openActionDataset with class directories", () => {
  test("lists videos and frame directories, and ignores other files", async () => {
    const clips = ["run/10.MP4", "run/2.mov", "run/2/1.jpg", "sit (é)/day/a/1.png"];
    const root = createFileTree([...clips, "run/._2.mov", ".DS_Store", "stray.mp4"], {
      "notes.txt": "x",
      "costs.csv": "a,b",
    });
    expect(await loadDatasetSummary(root)).toMatchObject({
      classes: ["run", "sit (é)"],
      train: ["run/2.mov run", "run/10.MP4 run", "sit (é)/day/a sit (é)"],
      notes: [expect.stringMatching(/skipped 2 files .*costs.csv.*notes.txt/), expect.stringContaining("stray.mp4")],
    });
  });

  test("detects split directories", async () => {
    expect(await loadDatasetSummary(createFileTree(["train/a/1.mp4", "Valid/b/2.mp4", "test/a/3.mp4"]))).toMatchObject({
      train: ["train/a/1.mp4 a"],
      validation: ["Valid/b/2.mp4 b"],
      test: ["test/a/3.mp4 a"],
    });
  });

  test.each([
    [
      ["a/v_a_g01_c01.avi", "a/v_a_g01_c02.avi", "b/v_b_g01_c01.avi"],
      ["v_a_g01", "v_a_g01", "v_b_g01"],
    ],
    [
      ["a/ann_a.mp4", "a/bo_a_2.mp4", "b/ann_b.mp4"],
      ["ann", "bo", "ann"],
    ],
    [
      ["a/ann.mp4", "a/bo.mp4", "b/ann.mp4"],
      ["ann", "bo", "ann"],
    ],
    [
      ["a/clip_a_1.mp4", "b/clip_b_1.mp4"],
      ["clip_a_1", "clip_b_1"],
    ],
  ])("assigns %j to the groups %j", async (files, groups) => {
    expect((await loadDatasetSummary(createFileTree(files))).groups).toEqual(groups);
  });

  test.each([
    [["1.mp4"], /have no class/],
    [["1.jpg"], /have no class/],
    [["all/a/1.mp4", "all/b/1.mp4"], /all clips are in "all"/],
    [["train/a/1.mp4", "extra/a/1.mp4"], /train is a split, but not extra/],
    [["rgb/a/1/1.jpg", "flow/a/1/x_1.jpg"], /flow, rgb are not classes/],
    [["data.zip"], /Extract/],
  ])("rejects %j", (files, message) => expect(loadDatasetSummary(createFileTree(files))).rejects.toThrow(message));
});

describe("listFrameFiles", () => {
  const listFrameNames = async (files, patterns) => {
    const root = createFileTree(files);
    expect(await listVideoPaths(root)).toEqual([root]);
    return Object.values(await listFrameFiles(root, patterns)).map((paths) =>
      paths.map((path) => relative(root, path)),
    );
  };

  test.each([
    [["2.png", "10.png"], [], []],
    [["img_00001.jpg"], ["flow_x_00001.jpg"], ["flow_y_00001.jpg"]],
    [["box-000001.jpg"], ["box-000001x.jpg"], ["box-000001y.jpg"]],
    [["rgb/1.jpg"], ["flow_x/1.jpg"], ["flow_y/1.jpg"]],
    [[], ["flow/x_1.jpg"], ["flow/y_1.jpg"]],
  ])("separates the RGB frames %j from the flow frames %j and %j", async (...streams) => {
    expect(await listFrameNames(streams.flat())).toEqual(streams);
  });

  test("requires framePatterns for nonstandard file names", async () => {
    const files = ["f1.jpg", "u1.jpg", "v1.jpg", "cover.jpg"];
    await expect(listFrameNames(files)).rejects.toThrow(/several image sequences/);
    expect(await listFrameNames(files, { x: "^u", y: "^v" })).toEqual([["f1.jpg"], ["u1.jpg"], ["v1.jpg"]]);
    await expect(listFrameNames(files, { x: "^u" })).rejects.toThrow(/1 x frames but 0 y/);
    await expect(listFrameNames(files, { rgb: "(" })).rejects.toThrow(/framePatterns/);
  });
});

describe("openActionDataset with a custom module", () => {
  const loadModuleDataset = (sample) => {
    const dataset = { layout: "custom", classes: ["walk", "run"], train: [{ path: "a.mp4", group: "ann", ...sample }] };
    return loadDatasetSummary(
      createFileTree([], { "data.ts": `export default async () => (${JSON.stringify(dataset)});` }),
      "data.ts",
    );
  };

  test("resolves paths relative to the module's directory", async () => {
    expect(await loadModuleDataset({ label: "run", start: 1, end: 2 })).toMatchObject({ train: ["a.mp4 1-2 run"] });
  });

  test("validates the returned dataset", async () => {
    await expect(loadModuleDataset({ label: "rnu" })).rejects.toThrow(/data.ts: "rnu".*Did you mean "run"/);
    await expect(loadModuleDataset({ label: 1 })).rejects.toThrow(/train\[0\].label/);
    await expect(loadModuleDataset({ label: "run", start: 2, end: 1 })).rejects.toThrow(/end must be after start/);
  });
});

describe.skipIf(!hasSharedData)("openActionDataset with real datasets", () => {
  const root = getSharedPath("data/action");

  test.each([
    ["ucf101-9", 9, 475, 191, 162, 62],
    ["weizmann-10", 10, 60, 30, 6, 3],
  ])("%s keeps its splits, which share no group", async (name, ...counts) => {
    const { classes, train, validation, groups } = await loadDatasetSummary(root, name);
    const groupCounts = [groups.slice(0, train.length), groups.slice(train.length)].map(
      (splitGroups) => new Set(splitGroups).size,
    );
    expect([classes.length, train.length, validation.length, ...groupCounts]).toEqual(counts);
    expect(new Set(groups).size).toBe(groupCounts[0] + groupCounts[1]);
  });

  test("listFrameFiles separates MMAction2's RGB and flow frames", async () => {
    const frames = await listFrameFiles(join(root, "awkward/mmaction2/rawframes"));
    expect(Object.values(frames).map(({ length }) => length)).toEqual([10, 5, 5]);
  });
});
