import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { makeSkeleton, SKELETONS } from "../../../../src/runtime/pose/skeleton.js";
import { getOksSigmas } from "../../../../src/tasks/pose/metrics/oks.js";
import { scorePosePredictions } from "../../../../src/tasks/pose/score.js";
import { openPoseDatasets } from "../../../../src/tasks/pose/splits.js";
import {
  createBlankJpeg,
  createCocoAnnotation,
  createCocoFile,
  createMpiiEntry,
  readPoseFiles,
  writeTempFiles,
} from "../../../support/pose-data.js";

const jpegBytes = await createBlankJpeg(200, 100);
const readCoco = (overrides, options) =>
  readPoseFiles({ "a.jpg": jpegBytes, "train.json": createCocoFile(overrides) }, options);
const createKeypoints = (jointCount, y) => Array.from({ length: jointCount }, (_, joint) => [10 + joint, y, 1]).flat();

async function scoreResults(overrides, results, options) {
  const directory = writeTempFiles({ "val.json": createCocoFile(overrides), "results.json": results });
  return (await scorePosePredictions(join(directory, "val.json"), join(directory, "results.json"), options)).metrics.ap;
}

describe("COCO categories", () => {
  const barbellJoints = ["end_a", "end_b"];
  const barbell = createCocoAnnotation({ category_id: 2, keypoints: [12, 57, 2, 98, 47, 2] });
  const twoSkeletons = {
    annotations: [createCocoAnnotation(), barbell],
    categories: [
      { ...createCocoFile().categories[0], name: "person" },
      { id: 2, name: "barbell", keypoints: barbellJoints },
    ],
  };

  it("names the skeletons if none is selected, or an unknown one", async () => {
    const names = /person \(id 1, 3 joints\), barbell \(id 2, 2 joints\)/;
    await expect(readCoco(twoSkeletons)).rejects.toThrow(new RegExp(`${names.source}.*--category`));
    await expect(readCoco(twoSkeletons, { category: "dog" })).rejects.toThrow(new RegExp(`"dog".*${names.source}`));
  });

  it.each([
    { category: "barbell" },
    { category: " Barbell" },
    { category: "2" },
    { category: 2 },
    { skeleton: makeSkeleton({ joints: barbellJoints }, "model") },
  ])("selects one by %j", async (options) => {
    const { skeleton, counts, notes } = await readCoco(twoSkeletons, options);
    expect([skeleton.joints, counts]).toEqual([barbellJoints, { train: 1 }]);
    expect(notes).toMatch(/reading barbell.*and not person/);
  });

  it("scores only the results and boxes of the selected category", async () => {
    const results = twoSkeletons.annotations.map((annotation) => ({ ...annotation, score: 1 }));
    expect(await scoreResults(twoSkeletons, results, { category: "barbell" })).toBe(100);
    expect(await scoreResults(twoSkeletons, [{ ...results[1], category_id: 1 }])).toBe(100);
    const { train } = await readCoco(twoSkeletons, { category: "barbell" });
    const boxFile = join(writeTempFiles({ "boxes.json": [results[0], { ...results[1], score: 0.5 }] }), "boxes.json");
    expect((await train.detections(boxFile)).map(({ score }) => score)).toEqual([0.5]);
  });

  it("logs merged categories, categories without keypoints and instances that are not cropped", async () => {
    const [{ keypoints }] = createCocoFile().categories;
    const { counts, notes } = await readCoco({
      annotations: [{}, { category_id: 2 }, { category_id: 3, keypoints: [] }, { iscrowd: 1 }, { area: 0 }].map(
        createCocoAnnotation,
      ),
      categories: [
        { id: 1, name: "cat", keypoints },
        { id: 2, name: "dog", keypoints },
        { id: 3, name: "ball" },
      ],
    });
    expect(counts).toEqual({ train: 2 });
    expect(notes).toMatch(
      /cat.*dog.*one class.*without keypoints: ball \(1\).*2 of 4.*1 marked as a crowd, 1 with an area/s,
    );
  });

  it("rejects a category for a format that has none", async () => {
    await expect(readPoseFiles({ "train.json": [createMpiiEntry()] }, { category: "dog" })).rejects.toThrow('"dog"');
  });

  it("rejects the merged poses of Label Studio's COCO export, except in a run that started with them", async () => {
    const createBox = (category_id, bbox) => ({ image_id: 1, category_id, bbox });
    const createExport = (...boxes) => ({
      info: { contributor: "Label Studio" },
      annotations: [createBox(0, [10, 10, 41, 61]), ...boxes, createCocoAnnotation()],
    });
    const twoPeople = createExport(createBox(0, [120, 5, 60, 90]));
    await expect(readCoco(twoPeople)).rejects.toThrow(/a\.jpg has 2 boxes but one pose.*JSON or YOLO export/);
    expect((await readCoco(twoPeople, { legacyConventions: true })).counts).toEqual({ train: 1 });
    const twoBalls = createExport(createBox(5, [15, 15, 9, 9]), createBox(5, [90, 15, 9, 9]));
    expect((await readCoco(twoBalls)).counts).toEqual({ train: 1 });
  });
});

describe("COCO keypoint groups", () => {
  const body = createCocoAnnotation({ keypoints: createKeypoints(17, 1) });
  const groups = { righthand_kpts: [21, 5], lefthand_kpts: [21, 4], face_kpts: [68, 3], foot_kpts: [6, 2] };
  const groupEntries = Object.entries(groups).map(([key, [count, y]]) => [key, createKeypoints(count, y)]);
  const wholeBody = {
    annotations: [{ ...body, ...Object.fromEntries(groupEntries) }],
    categories: [{ id: 1, keypoints: SKELETONS.coco.joints }],
  };

  it("reads COCO-WholeBody's 133 joints, with their flip indices and sigmas", async () => {
    const { skeleton, train, notes } = await readPoseFiles({
      "annotations/coco_wholebody_train_v1.0.json": createCocoFile(wholeBody),
      "train2017/a.jpg": jpegBytes,
    });
    const boundaries = [16, 17, 22, 23, 90, 91, 111, 112, 132];
    expect(boundaries.map((joint) => train.people[0].joints[joint].y)).toEqual([1, 2, 2, 3, 3, 4, 4, 5, 5]);
    expect(boundaries.map((joint) => skeleton.mirror[joint])).toEqual([15, 20, 19, 39, 88, 112, 132, 91, 111]);
    const sigmas = getOksSigmas(skeleton);
    expect(boundaries.map((joint) => sigmas[joint])).toEqual([
      0.089, 0.068, 0.094, 0.042, 0.008, 0.029, 0.031, 0.029, 0.031,
    ]);
    expect([skeleton.joints.length, notes]).toEqual([133, ""]);
  });

  it.each([{ skeleton: SKELETONS.coco }, { legacyConventions: true }])(
    "reads only the body for option set %#",
    async (options) => {
      const { skeleton, train, notes } = await readCoco(wholeBody, options);
      expect([skeleton.joints, train.people[0].joints.length]).toEqual([SKELETONS.coco.joints, 17]);
      expect(notes).toMatch(/reading 17 joints, and not .*face_kpts/);
    },
  );

  it("scores 17-joint results against the body", async () => {
    expect(await scoreResults(wholeBody, [{ ...body, score: 1 }])).toBe(100);
  });

  it("reads Human-Art's first joints, or all of them for a skeleton that has them", async () => {
    const joints = ["nose", "left_wrist", "right_wrist", "left_toe", "right_toe"];
    const humanArt = {
      annotations: [createCocoAnnotation({ keypoints_5: createKeypoints(5, 20) })],
      categories: [{ id: 1, keypoints: joints }],
    };
    const { skeleton, notes } = await readCoco(humanArt);
    expect([skeleton.joints, notes]).toEqual([joints.slice(0, 3), expect.stringContaining("keypoints_5")]);
    const { train } = await readCoco(humanArt, { skeleton: makeSkeleton({ joints }, "model") });
    expect(train.people[0].joints[4]).toEqual({ x: 14, y: 20 });
  });
});

it("prefers COCO files that name a split to the whole export, and leaves out an unlabelled test file", async () => {
  const { counts, notes } = await readPoseFiles({
    "images/a.jpg": jpegBytes,
    "annotations/gym export.json": createCocoFile({ annotations: [{}, {}].map(createCocoAnnotation) }),
    "annotations/train_data.json": createCocoFile(),
    "annotations/validation_data.json": createCocoFile(),
    "annotations/test_data.json": createCocoFile({ annotations: [] }),
  });
  expect(counts).toEqual({ train: 1, validation: 1 });
  expect(notes).toMatch(/not reading .*gym export\.json.*test split is left out/s);
});

describe("YOLO splits and classes", () => {
  const ROW = "0 0.5 0.5 0.25 0.5 0.5 0.25 2 0.25 0.5 1 0.4 0.4 2";
  const createSubset = (name, root = ".", rows = ROW) => ({
    [`${root}/images/${name}/a.jpg`]: jpegBytes,
    [`${root}/labels/${name}/a.txt`]: rows,
    [`${root}/${name}.txt`]: `data/images/${name}/a.jpg`,
  });
  const createYaml = (lines, path = "data.yaml") => ({ [path]: `kpt_shape: [3, 3]\n${lines}` });
  const createCvatExport = (subsets) =>
    Object.assign(
      createYaml(subsets.map((name) => `${name}: ${name}.txt`).join("\n")),
      ...subsets.map((name) => createSubset(name)),
    );

  it.each([
    [["Validation"], { validation: 1 }, /^$/],
    [["train", "Test"], { train: 1, test: 1 }, /^$/],
    [["default", "Val_2"], { train: 1, validation: 1 }, /^$/],
    [["Train", "spare"], { train: 1 }, /not reading spare/],
  ])("reads CVAT's subsets %j", async (subsets, expectedCounts, expectedNotes) => {
    const { counts, notes } = await readPoseFiles(createCvatExport(subsets));
    expect([counts, notes]).toEqual([expectedCounts, expect.stringMatching(expectedNotes)]);
  });

  it("keeps the splits of a run that started without CVAT's subsets", async () => {
    const { counts } = await readPoseFiles(createCvatExport(["train", "Validation"]), { legacyConventions: true });
    expect(counts).toEqual({ train: 1 });
  });

  it.each([
    ["images/test", {}, "does not exist"],
    ["test-dev.txt", { "test-dev.txt": "./images/test/absent.jpg" }, "has no labels"],
    ["images/test", { "images/test/a.jpg": jpegBytes }, "has no labels"],
  ])("leaves out the unused test split %s (%#)", async (path, files, reason) => {
    const { counts, notes } = await readPoseFiles({
      ...createSubset("train"),
      ...createYaml(`train: images/train\ntest: ${path}`),
      ...files,
    });
    expect([counts, notes]).toEqual([{ train: 1 }, expect.stringContaining(`${path} ${reason}`)]);
  });

  it("logs the directories that it does not read without a YAML", async () => {
    const { notes } = await readPoseFiles({
      ...createSubset("train"),
      ...createSubset("spare"),
      "images/test/a.jpg": "",
    });
    expect(notes).toMatch(/images\/test: .*labels\/spare: /s);
  });

  it("counts each person once if a split's directory holds images and labels", async () => {
    const files = { "train/images/a.jpg": jpegBytes, "train/labels/a.txt": ROW, ...createYaml("train: train") };
    expect((await readPoseFiles(files)).counts).toEqual({ train: 1 });
    await expect(readPoseFiles({ ...files, "train/labels/b.txt": ROW })).rejects.toThrow(
      /1 image is missing: \S+images\/b/,
    );
  });

  it.each([".", "dog-pose", "datasets/dog-pose"])("reads an Ultralytics YAML whose dataset is in %s", async (root) => {
    const yaml =
      "path: dog-pose\ntrain: images/train\nnames: {0: dog}\nkpt_names: {0: [None, nose, None]}\ndownload: a.zip";
    const { skeleton, counts } = await readPoseFiles({
      ...createSubset("train", root),
      ...createYaml(yaml, "dog-pose.yaml"),
    });
    expect([skeleton.joints, counts]).toEqual([["1", "nose", "3"], { train: 1 }]);
  });

  it("selects a class, and drops the padding of a shorter skeleton", async () => {
    const rows = createSubset("train", ".", [ROW, ROW, ROW.replace("0", "1")].join("\n"));
    const yaml = "train: images/train\nnames: [person, barbell]\nkpt_names: {0: [a, b, c], 1: [d, e]}";
    await expect(readPoseFiles({ ...rows, ...createYaml(yaml) })).rejects.toThrow(/person.*barbell.*--category/);
    const { train } = await readPoseFiles({ ...rows, ...createYaml(yaml) }, { category: "barbell" });
    expect(train.people.map(({ joints }) => joints.length)).toEqual([2]);
    expect((await readPoseFiles(rows, { category: 0 })).counts).toEqual({ train: 2 });
  });
});

describe("a directory with several label formats", () => {
  const yoloFiles = { "images/a.jpg": jpegBytes, "labels/a.txt": "0 0.5 0.5 0.2 0.2 0.5 0.5 2" };
  const labelStudioTasks = [{ data: { image: "a.jpg" }, annotations: [] }];

  it.each([
    [{ "train.json": createCocoFile() }, /labels: the COCO labels take precedence/],
    [{ "train.json": createCocoFile(), "tasks.json": labelStudioTasks }, /tasks.json: the COCO labels/],
    [{ "tasks.json": labelStudioTasks, "annotations.xml": "" }, /annotations.xml, .*tasks.json: the YOLO-pose labels/],
    [{ "labeled-data/video/CollectedData_ann.csv": "" }, /labeled-data: the YOLO-pose labels/],
    [{ "notes.json": {} }, /^$/],
  ])("reports those that are not read (%#)", async (otherFiles, note) => {
    expect((await readPoseFiles({ ...yoloFiles, ...otherFiles })).notes).toMatch(note);
  });

  it("rejects two YOLO images with one label file, but not two without any", async () => {
    await expect(readPoseFiles({ ...yoloFiles, "images/a.png": jpegBytes })).rejects.toThrow(
      /a.txt could label either .*a.jpg or .*a.png/,
    );
    const { counts } = await readPoseFiles({ ...yoloFiles, "images/b.jpg": jpegBytes, "images/b.png": jpegBytes });
    expect(counts).toEqual({ train: 1 });
  });
});

it("rejects a category for a dataset module", async () => {
  await expect(openPoseDatasets(["people.ts"], undefined, undefined, { category: "cat" })).rejects.toThrow(
    /--category has no effect on the dataset module people.ts/,
  );
});
