import { cpSync, existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join, relative } from "node:path";
import { describe, expect, test } from "vitest";
import { check, train } from "../../dist/api/index.js";
import { readImage } from "../../src/media/images.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { readLog, runCli } from "../support/cli.js";
import { createBlankJpeg, createCocoAnnotation, createCocoFile, writeTempFiles } from "../support/pose-data.js";
import { createSyntheticPoseDirectory, TINY_POSE_RECIPE } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { BLANK_FRAME, toSharpImage, writeTestFile } from "../tasks/gait/sequence-fixtures.js";
import "../support/warm-engine.js";

const runCheck = (task, data, options) => check(task, { data, out: createTempDirectory(), ...options });
const listUnreadableFiles = ({ problems }, root) => problems.map(({ file }) => relative(root, file));

describe("check pose", () => {
  test("counts samples by joint, names every unreadable file and duplicate, and exits with status 2", async () => {
    const data = await createSyntheticPoseDirectory({ train: 6, validation: 2, test: 3 });
    const getImagePath = (name) => join(data, "images", name);
    rmSync(getImagePath("train/2.jpg"));
    rmSync(getImagePath("test/1.jpg"));
    writeFileSync(getImagePath("val/1.jpg"), "");
    writeFileSync(getImagePath("train/4.jpg"), await createBlankJpeg(64, 64));
    cpSync(getImagePath("train/5.jpg"), getImagePath("test/3.jpg"));
    const cwd = createTempDirectory();
    const { status, stdout } = runCli(["check", "pose", "--data", data, "--json"], { cwd });
    const result = JSON.parse(stdout);
    expect([status, result.layout, result.files]).toEqual([2, "COCO", 11]);
    expect(result.counts[0]).toEqual({ name: "right_ankle", train: 5, validation: 2, test: 3 });
    expect(listUnreadableFiles(result, getImagePath(""))).toEqual([
      "test/1.jpg",
      "train/2.jpg",
      "train/4.jpg",
      "val/1.jpg",
    ]);
    expect(result.problems[2].message).toContain("labelled at 128×128, but is 64×64");
    expect(result.leaks).toEqual([{ splits: ["train", "test"], shared: [getImagePath("test/3.jpg")] }]);
    expect(existsSync(join(cwd, "runs/check-pose.png"))).toBe(true);
  });

  test("draws the keypoints, and warns of unlabelled joints and of disabled flipping", async () => {
    const data = writeTempFiles({ "a.jpg": await createBlankJpeg(200, 100), "labels.json": createCocoFile() });
    const out = join(createTempDirectory(), "sheet.png");
    const { status, stdout, stderr } = runCli(["check", "pose", "--data", data, "--out", out]);
    expect([status, stdout]).toEqual([0, expect.stringMatching(/right_hip +1\ntail +0\nall people +1\n\nAll 1 /)]);
    expect(stderr).toMatch(/Horizontal flip is disabled.*\nNo training people have the label tail\./);
    const sheetPixels = Buffer.from((await readImage(out)).data);
    expect([
      sheetPixels.includes(Buffer.from("e69f00", "hex")),
      sheetPixels.includes(Buffer.from("56b4e9", "hex")),
    ]).toEqual([true, true]);
  });

  test("names an annotation file that has no keypoints", async () => {
    const data = writeTempFiles({
      "a.jpg": await createBlankJpeg(200, 100),
      "labels.json": createCocoFile({ annotations: [] }),
    });
    await expect(runCheck("pose", data)).rejects.toThrow(/labels\.json: has no keypoint annotations/);
  });

  test("overwrites an earlier contact sheet, but no other file", async () => {
    const data = writeTempFiles({
      "a.jpg": await createBlankJpeg(200, 100),
      "val.json": createCocoFile({ annotations: [createCocoAnnotation()] }),
    });
    const { sheet, samples, notes } = await runCheck("pose", data);
    expect([samples, notes.at(-1)]).toEqual([
      { train: 0, validation: 1, test: 0 },
      expect.stringMatching(/only be used for evaluation/),
    ]);
    expect((await runCheck("pose", data, { out: sheet })).sheet).toBe(sheet);
    await expect(runCheck("pose", data, { out: join(data, "a.jpg") })).rejects.toThrow("already exists");
  });

  test("reports a holdout split, from which skipUnreadable may drop an unreadable image", async () => {
    const data = await createSyntheticPoseDirectory({ train: 4, validation: 0, test: 0 });
    // Images 2 and 4 are held out.
    const { leaks, ...result } = await runCheck("pose", data, { holdOut: 0.5 });
    expect([result.samples.validation, result.heldOut, leaks]).toEqual([2, ["validation"], []]);
    for (const name of ["1.jpg", "2.jpg"]) rmSync(join(data, "images/train", name));
    const run = await train("pose", {
      ...TINY_POSE_RECIPE,
      data,
      out: createTempDirectory(),
      holdOut: 0.5,
      steps: 0,
      skipUnreadable: true,
    });
    expect([run.samples, readLog(run.out)[0].text]).toEqual([1, expect.stringMatching(/2 of 4 images.*skipped/)]);
  });
});

test("check gait counts sequences by subject, and names blank sequences, duplicates and videos", async () => {
  const data = createTempDirectory();
  await writeSyntheticGaitDataset(data, { subjectCount: 5, views: [90], sequencesPerView: 2, frameCount: 3 });
  const subjects = readdirSync(data);
  const [firstSequence, secondSequence] = readdirSync(join(data, subjects[0])).map((name) => join(name, "090"));
  const getSequencePath = (subjectIndex, name) => join(data, subjects[subjectIndex], name);
  const blankPng = await toSharpImage(BLANK_FRAME).png().toBuffer();
  const listFramePaths = (directory) => readdirSync(directory).map((name) => join(directory, name));
  for (const frame of [
    ...listFramePaths(getSequencePath(1, firstSequence)),
    listFramePaths(getSequencePath(1, secondSequence))[0],
  ])
    writeFileSync(frame, blankPng);
  cpSync(getSequencePath(0, firstSequence), getSequencePath(3, secondSequence), { recursive: true });
  const video = writeTestFile(getSequencePath(0, "outdoors.mp4"));
  const partition = writeTestFile(
    join(createTempDirectory(), "sets.json"),
    JSON.stringify({ TRAIN_SET: subjects.slice(0, 2), TEST_SET: subjects.slice(2, 4) }),
  );

  const result = await runCheck("gait", data, { partition });
  expect(result.counts[2]).toEqual({ name: subjects[2], train: 0, validation: 0, test: 2 });
  expect(result.problems).toEqual([
    { file: getSequencePath(1, firstSequence), message: expect.stringMatching(/every frame .* blank/) },
  ]);
  expect(result.leaks).toEqual([{ splits: ["train", "test"], shared: [getSequencePath(3, secondSequence)] }]);
  expect(result.notes).toEqual(
    [video, `skipped: ${subjects[4]}`, "1 blank frames"].map((text) => expect.stringContaining(text)),
  );
  expect(readFileSync(result.sheet).length).toBeGreaterThan(1000);
});

test("check action counts the clips of a CSV list by class, and names missing clips and subjects in two splits", async () => {
  const data = createTempDirectory();
  await writeSyntheticActionDataset(data, { train: 4, validation: 0, test: 0 }, { size: 32, frames: 2 });
  const clips = readdirSync(join(data, "train")).map((name) =>
    join("train", name, readdirSync(join(data, "train", name))[0]),
  );
  const rows = [
    `${clips[0]};up;train;ann`,
    `${clips[1]};down;train;bo`,
    `${clips[2]};up;test;ann`,
    `${clips[3]};side;test;cy`,
    "gone;up;train;di",
  ];
  const table = writeTestFile(join(data, "clips.csv"), ["\uFEFFVideo;Label;Split;Person", ...rows].join("\r\n"));
  const result = await runCheck("action", table, { holdOut: 0 });
  expect(result.counts.map(Object.values)).toEqual([
    ["down", 1, 0, 0],
    ["side", 0, 0, 1],
    ["up", 2, 0, 1],
  ]);
  expect([listUnreadableFiles(result, data), result.leaks]).toEqual([
    ["gone"],
    [{ splits: ["train", "test"], shared: ["ann"] }],
  ]);
  expect(result.notes).toEqual(["No training clips have the label side."]);
  expect(readFileSync(result.sheet).length).toBeGreaterThan(1000);
});
