import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { SKELETONS } from "../../../../src/runtime/pose/skeleton.js";
import { openPoseDataset } from "../../../../src/tasks/pose/datasets/open.js";
import { scorePosePredictions } from "../../../../src/tasks/pose/score.js";
import { createBlankJpeg, createEstimate, writeTempFiles } from "../../../support/pose-data.js";

const jpegBytes = await createBlankJpeg(200, 100);
const BOX = "0 0.5 0.5 0.25 0.5";
const ROW = `${BOX} 0.5 0.25 2 0.25 0.5 1 nan 77 0`;
const JOINTS = [{ x: 100, y: 25 }, { x: 50, y: 50 }, null];

const createSampleFiles = (imageDirectory, labelDirectory, row = ROW) => ({
  [`${imageDirectory}/a.jpg`]: jpegBytes,
  [`${labelDirectory}/a.txt`]: row,
});
const createFlatFiles = (row) => createSampleFiles("images", "labels", row);
const createFilesWithYaml = (lines, row) => ({ ...createFlatFiles(row), "data.yaml": `train: images\n${lines}` });
const openDataset = (files, options) => openPoseDataset(writeTempFiles(files), options);
const readTrainSplit = async (files) => (await openDataset(files)).splits.train();

describe("openPoseDataset on YOLO directory structures", () => {
  const splitsInImages = createSampleFiles("images/val", "labels/val");
  const imagesInSplits = createSampleFiles("valid/images", "valid/labels");
  const createYaml = (lines) => ({ "set.yaml": `kpt_shape: [3, 3]\n${lines}` });

  it.each([
    ["split directories under images", splitsInImages],
    ["images under split directories", imagesInSplits],
    [
      "a path from another machine",
      { ...splitsInImages, ...createYaml("path: /elsewhere/set\nval: images/val\ntest:") },
    ],
    [
      "a path to a directory",
      { ...createSampleFiles("set/images", "set/labels"), ...createYaml("path: set\nval: [images]") },
    ],
    ["Roboflow's ../", { ...imagesInSplits, ...createYaml("val: ../valid/images") }],
    ["a list", { ...splitsInImages, ...createYaml("val: val.txt"), "val.txt": "\uFEFF./images/val/a.jpg \r\n\r\n" }],
    [
      "a list from another machine",
      { ...splitsInImages, ...createYaml("val: val.txt"), "val.txt": "C:\\data\\images\\val\\a.jpg" },
    ],
    ["upper-case extensions", { "images/val/a b.JPG": jpegBytes, "labels/val/a b.TXT": ROW }],
    [
      "a dataset with unrelated files",
      { ...splitsInImages, "images/val/b.jpg": jpegBytes, "labels/val/classes.txt": "cat", "labels/val/._a.txt": "?" },
    ],
  ])("reads %s", async (_, files) => {
    const { layout, splits } = await openDataset(files);
    expect([layout, Object.keys(splits)]).toEqual(["YOLO-pose", ["validation"]]);
    expect((await splits.validation()).people.map(({ joints }) => joints)).toEqual([JOINTS]);
  });

  it("opens a data YAML by its path", async () => {
    const { splits } = await openPoseDataset(join(writeTempFiles(createFilesWithYaml("")), "data.yaml"));
    expect((await splits.train()).people[0].box).toEqual({ center: { x: 99.5, y: 49.5 }, width: 61.25, height: 61.25 });
  });
});

describe("loadYoloSource", () => {
  it.each(["0 0", "-1 -1"])("reads two values per joint, with %s as unlabelled", async (unlabelledJoint) => {
    expect(
      (await readTrainSplit(createFlatFiles(`${BOX} 0.5 0.25 0.25 0.5 ${unlabelledJoint}`))).people[0].joints,
    ).toEqual(JOINTS);
  });

  it("distinguishes two joints with flags from three without", async () => {
    expect((await openDataset(createFlatFiles(`${BOX} 0.5 0.25 2 0.25 0.5 1`))).skeleton.joints).toEqual(["1", "2"]);
  });

  it("scales coordinates by the EXIF-oriented image size", async () => {
    expect(
      (await readTrainSplit({ ...createFlatFiles(), "images/a.jpg": await createBlankJpeg(100, 200, 6) })).people[0]
        .joints,
    ).toEqual(JOINTS);
  });

  it("estimates the area as 0.53 of the box", async () => {
    const split = await readTrainSplit(createFlatFiles());
    const computeShift = (oks) => 2 * 0.067 * Math.sqrt(-2 * Math.log(oks) * 0.53 * 50 * 50);
    const computeAp75 = (oks) =>
      split.score([createEstimate(split.people[0], { shift: computeShift(oks) })]).metrics.ap75;
    expect([computeAp75(0.751), computeAp75(0.749)]).toEqual([100, 0]);
  });

  it("takes joint names from kpt_names, and uses COCO's only if flip_idx is COCO's", async () => {
    const readSkeleton = async (lines) => (await openDataset(createFilesWithYaml(lines))).skeleton;
    expect((await readSkeleton("kpt_names:\n  0: [left_ear, right_ear, nose]")).mirror).toEqual([1, 0, 2]);
    expect(await readSkeleton(`kpt_shape: [17, 3]\nflip_idx: [${SKELETONS.coco.mirror}]`)).toEqual(SKELETONS.coco);
    expect(await readSkeleton("kpt_shape: [17, 3]")).toMatchObject({
      joints: expect.arrayContaining(["17"]),
      mirror: null,
    });
  });

  it.each([
    [createFilesWithYaml("kpt_shape: [3, 3]", `${ROW}\n\n${BOX}`), "a.txt, line 3: has 5 values, expected 14"],
    [createFlatFiles(BOX), "a.txt, line 1: has 5 values"],
    [createFlatFiles(ROW.replace("0.25", "0,25")), '"0,25" is not a number'],
    [createFlatFiles(ROW.replace("0.5", "120")), "120 is far outside 0 to 1"],
    [createFlatFiles(""), "there are no labels"],
    [{ ...createFlatFiles(), "labels/b.txt": ROW }, /1 image is missing: \S+images\/b\./],
    [{ ...createFlatFiles(), "data.yaml": "train: photos" }, "photos does not exist"],
    [{ ...createFlatFiles(), "data.yaml": "" }, "data.yaml: expected object"],
    [createFilesWithYaml("kpt_shape: [3, 4]"), '"kpt_shape[1]"'],
    [createFilesWithYaml("kpt_names: [a, b]"), "2 names for 3 joints"],
    [createFilesWithYaml("flip_idx: [1, 2, 0]"), "must swap joints in pairs"],
    [createFilesWithYaml("kpt_names: [left_ear, right_ear, nose]\nflip_idx: [2, 1, 0]"), "left_ear, right_ear"],
  ])("reports invalid dataset %#", async (files, message) => {
    await expect(readTrainSplit(files)).rejects.toThrow(message);
  });
});

describe("invalid YOLO files", () => {
  const createNamedFiles = (name, row, image = jpegBytes) => ({
    [`images/${name}.jpg`]: image,
    [`labels/${name}.txt`]: row,
  });
  const invalidFiles = { ...createNamedFiles("short", BOX), ...createNamedFiles("utf16", Buffer.from(ROW, "utf16le")) };

  it("are listed in one error, with the missing images", async () => {
    await expect(readTrainSplit({ ...createFlatFiles(), ...invalidFiles, "labels/orphan.txt": ROW })).rejects.toThrow(
      /1 image is missing: \S+orphan.*2 files are invalid.*utf16\.txt: this is not UTF-8.*short\.txt, line 1/s,
    );
  });

  it("are reported if there is no valid file", async () => {
    await expect(readTrainSplit({ ...invalidFiles, "data.yaml": "train: images\nkpt_shape: [3, 3]" })).rejects.toThrow(
      /utf16.*short/s,
    );
    await expect(readTrainSplit(createFlatFiles(Buffer.from(ROW, "utf16le")))).rejects.toThrow(
      "a.txt: this is not UTF-8",
    );
  });

  it("make scorePosePredictions throw, as does an unreadable image header", async () => {
    const directory = writeTempFiles({
      ...createFlatFiles(),
      ...invalidFiles,
      ...createNamedFiles("corrupt", ROW, ""),
      "predictions.json": [],
    });
    await expect(scorePosePredictions(directory, join(directory, "predictions.json"))).rejects.toThrow(
      /3 files.*utf16.*corrupt\.jpg.*short/s,
    );
  });
});
