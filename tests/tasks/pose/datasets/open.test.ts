import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { UserError } from "../../../../src/core/errors.js";
import { range } from "../../../../src/core/math.js";
import { SKELETONS } from "../../../../src/runtime/pose/skeleton.js";
import { openPoseDataset } from "../../../../src/tasks/pose/datasets/open.js";
import { openPoseDatasets } from "../../../../src/tasks/pose/splits.js";
import { writeMat } from "../../../support/mat.js";
import {
  createBlankJpeg,
  createEstimate,
  createMpiiEntry,
  createMpiiGroundTruth,
  writeTempFiles,
} from "../../../support/pose-data.js";
import { getSharedPath, hasSharedData } from "../../../support/shared.js";

const jpegBytes = await createBlankJpeg(200, 100);

function writeLspDataset(files, shape, data) {
  const directory = writeTempFiles(files);
  writeMat(join(directory, "joints.mat"), { joints: { shape, data } });
  return directory;
}

describe("openPoseDataset on LSP", () => {
  it("keeps occluded joints, and crops the full image", async () => {
    const data = [...range(14), ...range(14).map((joint) => 50 + joint), ...Array(14).fill(1)];
    const { layout, splits } = await openPoseDataset(
      writeLspDataset({ "images/im0001.jpg": jpegBytes }, [3, 14, 1], data),
    );
    expect([layout, Object.keys(splits)]).toEqual(["LSP", ["train"]]);
    const [person] = (await splits.train()).people;
    expect(person.joints[3]).toEqual({ x: 3, y: 53 });
    expect(person.box).toEqual({ center: { x: 100, y: 50 }, width: 200, height: 100 });
  });

  it("uses the second half of 2,000 people as the test split, and lists missing images in one error", async () => {
    const { splits } = await openPoseDataset(writeLspDataset({}, [3, 14, 2000], Array(84000).fill(1)));
    await expect(splits.test()).rejects.toThrow(/1000 images are missing: \S+im1001\.jpg.* and 995 more/);
  });

  it("drops LSP-extended's unlabelled joints, and crops a square around the others", async () => {
    const data = [[10, 20, 1], [40, 80, 1], ...Array(12).fill([-999, 999, 0])].flat();
    const { layout, splits } = await openPoseDataset(
      writeLspDataset({ "images/im00001.jpg": jpegBytes }, [14, 3, 1], data),
    );
    const [person] = (await splits.train()).people;
    expect(layout).toBe("LSP-extended");
    expect(person.joints).toEqual([{ x: 10, y: 20 }, { x: 40, y: 80 }, ...Array(12).fill(null)]);
    expect(person.box).toEqual({ center: { x: 25, y: 50 }, width: 80, height: 80 });
  });

  it("rejects a joints array of another shape", async () => {
    await expect(openPoseDataset(writeLspDataset({}, [2, 14], Array(28).fill(0)))).rejects.toThrow(
      '"joints" has shape [2, 14]',
    );
  });
});

describe("openPoseDataset on MPII", () => {
  function openMpiiDataset(groundTruthCount) {
    const directory = writeTempFiles({
      "images/a.jpg": jpegBytes,
      "images/b.jpg": jpegBytes,
      "annot/train.json": [createMpiiEntry(), createMpiiEntry({ center: [-1, -1] })],
      "annot/valid.json": [createMpiiEntry(), createMpiiEntry({ image: "b.jpg" })],
      "annot/trainval.json": [createMpiiEntry()],
      "annot/test.json": [{ image: "a.jpg", center: [1, 1], scale: 1 }],
    });
    writeMat(join(directory, "annot/gt_valid.mat"), createMpiiGroundTruth(groundTruthCount));
    return openPoseDataset(directory);
  }

  it("adjusts boxes, and converts coordinates to zero-based", async () => {
    const { splits } = await openMpiiDataset(2);
    expect(Object.keys(splits)).toEqual(["train", "validation"]);
    const [centered, uncentered] = (await splits.train()).people;
    expect(centered.box).toEqual({ center: { x: 100, y: 80 }, width: 500, height: 500 });
    expect(centered.joints[1]).toEqual({ x: 10, y: 20 });
    expect(uncentered.box.width).toBe(400);
  });

  it("scores by PCKh if head boxes exist, also in a subset, and otherwise by PCK", async () => {
    const { splits } = await openMpiiDataset(2);
    const train = await splits.train();
    const validation = await splits.validation();
    const subset = validation.select((image) => image.endsWith("b.jpg"));
    const scoreShifted = (split, shift) =>
      split.score(split.people.map((person) => createEstimate(person, { shift }))).metrics;
    expect(subset.people).toHaveLength(1);
    expect([scoreShifted(subset, 15).pckh, scoreShifted(subset, 15.5).pckh]).toEqual([100, 0]);
    expect(scoreShifted(train, 0)).toEqual({ pck: 100, auc: 100 });
  });

  it("rejects head boxes whose count differs from the annotations", async () => {
    await expect((await openMpiiDataset(3)).splits.validation()).rejects.toThrow(
      /has 3 people, but \S+valid\.json has 2/,
    );
  });

  it("accepts invalid coordinates only for unlabelled joints", async () => {
    const joints = createMpiiEntry().joints.with(2, [null, "?"]);
    const readTrainSplit = async (entry) =>
      (await openPoseDataset(writeTempFiles({ "a.jpg": jpegBytes, "people.json": [entry] }))).splits.train();
    const { people } = await readTrainSplit(createMpiiEntry({ joints, joints_vis: Array(16).fill(1).with(2, 0) }));
    expect(people[0].joints[2]).toBeNull();
    await expect(readTrainSplit(createMpiiEntry({ joints }))).rejects.toThrow('people.json: "[0].joints[2]"');
  });
});

describe("detectDatasetFormat", () => {
  it.each([
    [
      "a directory with no annotations",
      { "notes.json": { a: 1 }, "a.jpg": jpegBytes },
      ".",
      "no pose annotations were found",
    ],
    ["a file of an unknown format", { "a.jpg": jpegBytes }, "a.jpg", "no pose annotations were found"],
    ["a missing path", {}, "absent", "no such file or directory"],
    [
      "a corrupt file beside a valid one",
      { "train.json": [createMpiiEntry()], "valid.json": "[{" },
      ".",
      "not valid JSON",
    ],
    [
      "two files for one split",
      { "a.json": [createMpiiEntry()], "b.json": [createMpiiEntry()] },
      ".",
      "both be the train split",
    ],
  ])("reports %s", async (_, files, path, message) => {
    const error = await openPoseDataset(join(writeTempFiles(files), path)).catch((thrown) => thrown);
    expect(error).toBeInstanceOf(UserError);
    expect(error.message).toContain(message);
  });
});

describe.skipIf(!hasSharedData)("openPoseDataset on published datasets", () => {
  const openSharedDataset = (name, options) => openPoseDataset(getSharedPath(`data/pose/${name}`), options);

  it("reads LSP's training and test splits", async () => {
    const { splits } = await openSharedDataset("lsp");
    const train = await splits.train();
    const test = await splits.test();
    expect([train.people.length, test.people.length]).toEqual([1000, 1000]);
    expect(train.people[0].joints[0]).toEqual({ x: expect.closeTo(29.746459, 5), y: expect.closeTo(143.34544, 5) });
  });

  it.each(["train", "validation"])(
    "reads the same %s people from COCO JSON and from its YOLO labels",
    async (split) => {
      const listCoordinates = async ({ splits }) =>
        (await splits[split]()).people
          .flatMap(({ box, joints }) => [box.center, { x: box.width, y: box.height }, ...joints])
          .flatMap((point) => (point ? [point.x, point.y] : [-1, -1]));
      const json = await openSharedDataset("coco-mini");
      const yolo = await openSharedDataset("coco-mini/labels", { skeleton: SKELETONS.coco });
      expect([json.layout, yolo.layout]).toEqual(["COCO", "YOLO-pose"]);
      expect(await listCoordinates(yolo)).toEqual(
        (await listCoordinates(json)).map((value) => expect.closeTo(value, 2)),
      );
    },
  );

  it("reports the errors in two CVAT exports", async () => {
    await expect(openSharedDataset("cvat-exports/empty-export")).rejects.toThrow("has no keypoint annotations");
    const { skeleton, splits } = await openSharedDataset("cvat-exports/tiger-skeleton");
    expect([skeleton.joints.length, skeleton.mirror]).toEqual([13, null]);
    await expect(splits.train()).rejects.toThrow("2 images are missing");
  });
});

it("openPoseDatasets validates the dataset of a custom module", async () => {
  const source = `export default () => ({ layout: "Custom", skeleton: { joints: ["a"] }, splits: { train: [] } });`;
  const path = join(writeTempFiles({ "custom.mjs": source }), "custom.mjs");
  await expect(openPoseDatasets([path])).rejects.toThrow(/custom\.mjs: "splits\.train": expected a function/);
});
