import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import sharp from "sharp";
import { openPoseDataset } from "../../src/tasks/pose/datasets/open.js";
import { createTempDirectory } from "./temp-directory.js";

/** Encodes a gray JPEG. `width` and `height` are its stored size, before the EXIF `orientation`. */
export const createBlankJpeg = (width, height, orientation = 1) =>
  sharp({ create: { width, height, channels: 3, background: "gray" } })
    .withMetadata({ orientation })
    .jpeg()
    .toBuffer();

/** Writes `{ path: content }` to a new temporary directory. Content other than a string or Buffer is written as JSON. */
export function writeTempFiles(files) {
  const directory = createTempDirectory();
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(directory, name)), { recursive: true });
    const isRaw = typeof content === "string" || Buffer.isBuffer(content);
    writeFileSync(join(directory, name), isRaw ? content : JSON.stringify(content));
  }
  return directory;
}

/** Writes `files` and reads every split of them. Returns the splits, their numbers of people and the logged notes. */
export async function readPoseFiles(files, options = {}) {
  const notes = [];
  const notify = ({ text }) => notes.push(text);
  const { layout, skeleton, splits: readers } = await openPoseDataset(writeTempFiles(files), { ...options, notify });
  const splits = {};
  for (const [name, read] of Object.entries(readers)) splits[name] = await read();
  const counts = Object.fromEntries(Object.entries(splits).map(([name, { people }]) => [name, people.length]));
  return { layout, skeleton, ...splits, counts, notes: notes.join("\n") };
}

export const createCocoAnnotation = (overrides = {}) => ({
  image_id: 1,
  category_id: 1,
  bbox: [10, 10, 41, 61],
  area: 2000,
  keypoints: [20, 20, 2, 20, 60, 1, 0, 0, 0],
  ...overrides,
});

/** Creates COCO annotations. The default is one person with three joints, in a 200×100 image named a.jpg. */
export const createCocoFile = (overrides = {}) => ({
  images: [{ id: 1, file_name: "a.jpg", width: 200, height: 100 }],
  annotations: [createCocoAnnotation()],
  categories: [{ id: 1, keypoints: ["left_shoulder", "right_hip", "tail"], skeleton: [[1, 2]] }],
  ...overrides,
});

/** Creates an MPII annotation whose joint j is at (10j + 1, 21), in MPII's one-based coordinates. */
export const createMpiiEntry = (overrides = {}) => ({
  image: "a.jpg",
  center: [101, 51],
  scale: 2,
  joints: Array.from({ length: 16 }, (_, joint) => [10 * joint + 1, 21]),
  joints_vis: Array(16).fill(1),
  ...overrides,
});

/** Creates the variables of gt_valid.mat for `personCount` copies of `createMpiiEntry()`, with a head size of 30. */
export function createMpiiGroundTruth(personCount) {
  const repeatPerPerson = (values) => values.flatMap((value) => Array(personCount).fill(value));
  return {
    jnt_missing: { shape: [16, personCount], data: repeatPerPerson(Array(16).fill(0)) },
    pos_gt_src: { shape: [16, 2, personCount], data: repeatPerPerson(createMpiiEntry().joints.flat()) },
    headboxes_src: { shape: [2, 2, personCount], data: repeatPerPerson([0, 0, 30, 40]) },
  };
}

/** Creates an estimate of `subject` whose keypoints are `joints`, translated by `shift` pixels along x. */
export const createEstimate = (subject, { joints = subject.joints, shift = 0, score = 1 } = {}) => ({
  subject,
  crop: subject.box,
  keypoints: joints.map((joint) => ({ x: (joint?.x ?? 0) + shift, y: joint?.y ?? 0, score })),
});
