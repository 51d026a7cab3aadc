import { join } from "node:path";
import sharp from "sharp";
import { describe, expect, it } from "vitest";
import { readImage } from "../../../../src/media/images.js";
import { makeSkeleton, SKELETONS } from "../../../../src/runtime/pose/skeleton.js";
import { openPoseDataset } from "../../../../src/tasks/pose/datasets/open.js";
import {
  createBlankJpeg,
  createCocoAnnotation,
  createCocoFile,
  createEstimate,
  writeTempFiles,
} from "../../../support/pose-data.js";

const jpegBytes = await createBlankJpeg(200, 100);
const openDataset = (overrides, files = {}, options = {}) =>
  openPoseDataset(writeTempFiles({ "a.jpg": jpegBytes, "labels.json": createCocoFile(overrides), ...files }), options);
const readTrainSplit = async (overrides, files) => (await openDataset(overrides, files)).splits.train();
const createSingleAnnotation = (overrides) => ({ annotations: [createCocoAnnotation(overrides)] });
const twoImages = [...createCocoFile().images, { id: 2, file_name: "b.jpg" }];

describe("openPoseDataset on COCO directory structures", () => {
  it.each([
    ["annotations/person_keypoints_val2017.json", "images/val2017/a.jpg", "validation"],
    ["annotations/person_keypoints_train2017.json", "train2017/a.jpg", "train"],
    ["annotations/person_keypoints_default.json", "images/default/a.jpg", "train"],
    ["valid/_annotations.coco.json", "valid/a.jpg", "validation"],
    ["test_people.json", "images/a.jpg", "test"],
    ["latest.json", "a.jpg", "train"],
  ])("reads %s from its directory and from its own path", async (file, image, split) => {
    const directory = writeTempFiles({
      [file]: createCocoFile(),
      [image]: jpegBytes,
      "results.json": [{ image_id: 1 }],
    });
    for (const path of [directory, join(directory, file)]) {
      const { layout, splits } = await openPoseDataset(path);
      expect([layout, Object.keys(splits)]).toEqual(["COCO", [split]]);
      expect((await splits[split]()).people[0].image).toBe(join(directory, image));
    }
  });

  it("rejects splits with different skeletons", async () => {
    const otherFile = createCocoFile({ categories: [{ id: 1, keypoints: ["a", "b", "c"] }] });
    await expect(readTrainSplit({}, { "val.json": otherFile })).rejects.toThrow("its joints differ");
  });
});

describe("COCO annotations", () => {
  it("excludes crowds, instances with no joints or area, and other categories", async () => {
    const excludedOverrides = [
      { iscrowd: 1 },
      { keypoints: Array(9).fill(0) },
      { area: 0 },
      { category_id: 2, keypoints: [] },
    ];
    const { people } = await readTrainSplit({
      annotations: [createCocoAnnotation(), ...excludedOverrides.map(createCocoAnnotation)],
    });
    expect(people.map(({ box }) => box)).toEqual([{ center: { x: 30, y: 40 }, width: 50, height: 75 }]);
  });

  it("clips boxes as the FPD code does, and ignores the coordinates of unlabelled joints", async () => {
    const { people } = await readTrainSplit(
      createSingleAnnotation({ bbox: [-5, 59, 41, 90], keypoints: [1, 2, 1, null, "?", 0, 9, 9, 0] }),
    );
    expect(people[0].box).toEqual({ center: { x: 20, y: 79 }, width: 50, height: 50 });
    expect(people[0].joints).toEqual([{ x: 1, y: 2 }, null, null]);
  });

  it("computes a missing box from the joints", async () => {
    const { people } = await readTrainSplit(
      createSingleAnnotation({ bbox: [], area: null, keypoints: [10, 10, 2, 51, 71, 2, 0, 0, 0] }),
    );
    expect(people[0].box).toEqual({ center: { x: 30, y: 40 }, width: 50, height: 75 });
  });

  it("requires only the images that have people, and defers corrupt images to decoding", async () => {
    expect((await readTrainSplit({ images: twoImages }, { "a.jpg": "" })).people).toHaveLength(1);
    await expect(readTrainSplit({ images: twoImages, ...createSingleAnnotation({ image_id: 2 }) })).rejects.toThrow(
      /missing: \S+b\.jpg/,
    );
  });

  it.each([5, 6, 7, 8])("applies EXIF orientation %i to labels in the stored frame", async (orientation) => {
    const raw = { width: 200, height: 100, channels: 1 };
    const markerImage = sharp(Buffer.alloc(200 * 100).fill(255, 60 * 200 + 20, 60 * 200 + 21), { raw });
    const [{ image, joints, box }] = (
      await readTrainSplit({}, { "a.jpg": await markerImage.withMetadata({ orientation }).png().toBuffer() })
    ).people;
    const { data, width } = await readImage(image);
    expect(data[3 * (joints[1].y * width + joints[1].x)]).toBe(255);
    expect([box.width, box.height]).toEqual([75, 50]);
  });

  it("does not transform labels in the oriented frame", async () => {
    expect((await readTrainSplit({}, { "a.jpg": await createBlankJpeg(100, 200, 6) })).people[0].joints[1]).toEqual({
      x: 20,
      y: 60,
    });
  });

  it.each([
    [{ annotations: [] }, "has no keypoint annotations"],
    [createSingleAnnotation({ keypoints: Array(9).fill(0) }), "no annotation has a labelled joint"],
    [createSingleAnnotation({ keypoints: [1, 2, 2] }), '"annotations[0]" has 3 keypoint values'],
    [createSingleAnnotation({ keypoints: [1, null, 2, 0, 0, 0, 0, 0, 0] }), "[1,null,2] for joint left_shoulder"],
    [createSingleAnnotation({ bbox: [1, 2, 3] }), '"annotations[0].bbox": expected [x, y, width, height]'],
    [createSingleAnnotation({ image_id: 7 }), "has the undefined image_id 7"],
    [createSingleAnnotation({ category_id: 7 }), "category_id 7"],
    [{ images: [twoImages[0], twoImages[0]] }, "two images have the id 1"],
    [{ images: [twoImages[0], { id: 2, file_name: "a.jpg" }] }, "a.jpg is listed twice"],
    [{ images: [{ id: 1, file_name: "a.jpg", width: 400, height: 200 }] }, "labelled at 400×200, but is 200×100"],
  ])("reports invalid file %#", async (overrides, message) => {
    await expect(readTrainSplit(overrides)).rejects.toThrow(message);
  });
});

describe("resolveJointNames", () => {
  const skeleton = makeSkeleton({ joints: ["left_paw", "right_paw", "nose"] }, "test");
  const numberedCategories = { categories: [{ id: 1, keypoints: ["1", "2", "3"] }] };

  it("prefers the joint names in the file", async () => {
    const dataset = await openDataset({}, {}, { skeleton });
    expect(dataset.skeleton).toEqual({ joints: ["left_shoulder", "right_hip", "tail"], mirror: null, limbs: [[0, 1]] });
  });

  it("uses the skeleton option if the file has numbers or no names", async () => {
    expect((await openDataset(numberedCategories, {}, { skeleton })).skeleton).toEqual(skeleton);
    expect((await openDataset({ categories: [{ id: 1 }] }, {}, { skeleton })).skeleton).toEqual(skeleton);
    await expect(openDataset(numberedCategories, {}, { skeleton: SKELETONS.lsp })).rejects.toThrow(
      "3 joints, but the skeleton has 14",
    );
  });
});

describe("PoseSplit.score on COCO", () => {
  const writeBoxFile = (boxes) => join(writeTempFiles({ "boxes.json": boxes }), "boxes.json");
  const createDetection = (overrides) => ({
    image_id: 1,
    category_id: 1,
    bbox: [10, 10, 40, 60],
    score: 0.9,
    ...overrides,
  });

  it("returns AP, then PCK, for ground-truth boxes", async () => {
    const split = await readTrainSplit();
    const { metrics, breakdown } = split.score(split.people.map((person) => createEstimate(person)));
    expect(Object.entries(metrics)).toEqual(["ap", "ap50", "ap75", "apMedium", "ar", "pck"].map((name) => [name, 100]));
    expect(breakdown).toEqual({});
  });

  it("counts a detection in an image with no people as a false positive", async () => {
    const split = await readTrainSplit({ images: twoImages }, { "b.jpg": jpegBytes });
    const file = writeBoxFile(
      [{}, { image_id: 2, score: 1 }, { category_id: 3 }, { image_id: 9 }].map(createDetection),
    );
    const instances = await split.detections(file);
    const { joints } = split.people[0];
    expect(instances.map(({ box }) => box.width)).toEqual([50, 50]);
    expect(split.score(instances.map((instance) => createEstimate(instance, { joints }))).metrics).toMatchObject({
      ap: 50,
      pck: 100,
    });
    expect(await split.select((image) => image.endsWith("a.jpg")).detections(file)).toHaveLength(1);
  });

  it("rejects detections of unknown or missing images", async () => {
    const split = await readTrainSplit({ images: twoImages });
    await expect(split.detections(writeBoxFile([createDetection({ image_id: 9 })]))).rejects.toThrow("no box has");
    await expect(split.detections(writeBoxFile([createDetection({ image_id: 2 })]))).rejects.toThrow(
      "1 image is missing",
    );
  });
});
