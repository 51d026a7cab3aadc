import { join, relative } from "node:path";
import { expect, test } from "vitest";
import { openPoseDataset } from "../../../../src/tasks/pose/datasets/open.js";
import { createBlankJpeg, writeTempFiles } from "../../../support/pose-data.js";

// One synthetic person, in each annotation tool's export format. Roboflow's directories and parent category follow
// its rfdetr package. COCO Annotator's fields have not been compared with a real export.
const jpegBytes = await createBlankJpeg(200, 100);
const keypoints = ["left_paw", "right_paw", "tail"];
const person = { id: 1, image_id: 1, category_id: 1, keypoints: [10, 10, 2, 51, 71, 1, 0, 0, 0], num_keypoints: 2 };
const image = { id: 1, width: 200, height: 100, file_name: "a.jpg" };
const bbox = [10, 10, 41, 61];

const createCvatExport = (file_name = "a.jpg") => ({
  info: { contributor: "", year: "" },
  categories: [
    { id: 1, name: "cat", supercategory: "", keypoints, skeleton: [[1, 2]] },
    { id: 2, name: "left_paw", supercategory: "cat", keypoints: [], skeleton: [] },
  ],
  images: [{ ...image, file_name, license: 0, date_captured: 0 }],
  annotations: [{ ...person, segmentation: [], area: 2501, bbox, iscrowd: 0, attributes: { occluded: false } }],
});

const createLabelStudioExport = (file_name) => ({
  images: [
    { ...image, id: 0, file_name },
    { id: 1, file_name: "skipped.jpg", width: null, height: null },
  ],
  categories: [
    { id: 0, name: "cat" },
    { id: 1, name: "default", supercategory: "default", keypoints, skeleton: [] },
  ],
  annotations: [
    { id: 0, image_id: 0, category_id: 0, segmentation: [], bbox: [5, 5, 60, 80], ignore: 0, iscrowd: 0, area: 4800 },
    { ...person, image_id: 0, bbox, iscrowd: 0 },
  ],
  info: { year: 2025, contributor: "Label Studio" },
});

const roboflowExport = {
  categories: [
    { id: 0, name: "cats", supercategory: "none" },
    { id: 1, name: "cat", supercategory: "cats", keypoints },
  ],
  images: [{ ...image, id: 0, file_name: "a_jpg.rf.0f.jpg", extra: { name: "a.jpg" } }],
  annotations: [{ ...person, image_id: 0, bbox, area: 2501, segmentation: [], iscrowd: 0 }],
};

const cocoAnnotatorExport = {
  images: [{ ...image, dataset_id: 3, path: "/datasets/cats/monday/a.jpg", annotated: true, metadata: {} }],
  categories: [{ id: 1, name: "cat", color: "#00ff00", keypoint_colors: [], keypoints, skeleton: [[1, 2]] }],
  annotations: [{ ...person, segmentation: [], area: 0, bbox: [0, 0, 0, 0], iscrowd: false, isbbox: false }],
};

test.each([
  ["CVAT", "annotations/person_keypoints_Train.json", createCvatExport("monday/a.jpg"), "images/Train/monday/a.jpg"],
  [
    "CVAT, unpacked on macOS",
    "annotations/person_keypoints_default.json",
    createCvatExport("é.jpg"),
    "images/e\u0301.jpg",
  ],
  ["Label Studio", "result.json", createLabelStudioExport("images/0f-a.jpg"), "images/0f-a.jpg"],
  [
    "Label Studio, without images",
    "result.json",
    createLabelStudioExport("../../media/upload/1/0f-a.jpg"),
    "images/0f-a.jpg",
  ],
  ["Roboflow", "train/_annotations.coco.json", roboflowExport, "train/a_jpg.rf.0f.jpg"],
  ["COCO Annotator", "cats-1.json", cocoAnnotatorExport, "monday/a.jpg"],
  ["COCO Annotator, on its server", ".exports/coco-1.json", cocoAnnotatorExport, "monday/a.jpg"],
])("openPoseDataset reads an export of %s", async (_, file, content, path) => {
  const directory = writeTempFiles({ [file]: content, [path]: jpegBytes });
  const { skeleton, splits } = await openPoseDataset(file.startsWith(".") ? join(directory, file) : directory);
  const [{ image, joints, box }, ...others] = (await splits.train()).people;
  expect([relative(directory, image).normalize(), skeleton.mirror, others]).toEqual([path.normalize(), [1, 0, 2], []]);
  expect(joints).toEqual([{ x: 10, y: 10 }, { x: 51, y: 71 }, null]);
  expect(box).toEqual({ center: { x: 30, y: 40 }, width: 50, height: 75 });
});

test("openPoseDataset treats Label Studio's labels as EXIF-oriented, although the file has the stored size", async () => {
  const directory = writeTempFiles({
    "result.json": createLabelStudioExport("images/a.jpg"),
    "images/a.jpg": await createBlankJpeg(200, 100, 6),
  });
  const [{ joints }] = (await (await openPoseDataset(directory)).splits.train()).people;
  expect(joints[1]).toEqual({ x: 51, y: 71 });
});

test("openPoseDataset does not fall back to base names that are ambiguous", async () => {
  const images = ["monday", "friday"].map((day, index) => ({ ...image, id: index + 1, file_name: `${day}/a.jpg` }));
  const { splits } = await openPoseDataset(
    writeTempFiles({ "cats.json": { ...createCvatExport(), images }, "a.jpg": jpegBytes }),
  );
  await expect(splits.train()).rejects.toThrow(/missing: \S+monday/);
});
