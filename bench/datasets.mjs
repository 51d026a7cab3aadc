// Writes synthetic datasets of tiny, distinct files, to time `check` on: node bench/datasets.mjs DIRECTORY FILE_COUNT
import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import sharp from "sharp";
import { range } from "../dist/core/math.js";

const outputDirectory = process.argv[2];
const fileCount = Number(process.argv[3]);
const FRAMES_PER_SAMPLE = 10;

function writeDatasetFile(name, content) {
  mkdirSync(dirname(join(outputDirectory, name)), { recursive: true });
  writeFileSync(join(outputDirectory, name), content);
}

const getSplitName = (index) => ["val", "test"][index % 10] ?? "train";
const createBlankImage = (size) => sharp({ create: { width: size, height: size, channels: 3, background: "gray" } });
// Decoders ignore trailing bytes. Files of equal size are the worst case for duplicate detection.
const appendIndex = (image, index) => Buffer.concat([image, Buffer.from(String(index).padStart(9))]);

/** Encodes the bits of `sequenceIndex` in the outline, so that all sequences differ. */
function encodeSilhouette(sequenceIndex) {
  const isBody = (x, y) => x >= 8 && x < 16 + ((sequenceIndex >> (y % 16)) & 1) * 8;
  const data = new Uint8Array(32 * 32).map((_, index) => (isBody(index % 32, index >> 5) ? 255 : 0));
  return sharp(data, { raw: { width: 32, height: 32, channels: 1 } })
    .png()
    .toBuffer();
}

const image = await createBlankImage(16).jpeg().toBuffer();
for (const split of ["train", "val", "test"]) {
  const ids = range(fileCount).filter((id) => getSplitName(id) === split);
  for (const id of ids) writeDatasetFile(`pose/${split}/${id}.jpg`, appendIndex(image, id));
  const images = ids.map((id) => ({ id, file_name: `${id}.jpg`, width: 16, height: 16 }));
  const annotations = ids.map((id) => ({ image_id: id, category_id: 1, keypoints: [4, 4, 2, 12, 12, 2] }));
  const categories = [{ id: 1, keypoints: ["left_hand", "right_hand"] }];
  writeDatasetFile(`pose/${split}/labels.json`, JSON.stringify({ images, annotations, categories }));
}

for (const index of range(fileCount / FRAMES_PER_SAMPLE)) {
  const silhouette = await encodeSilhouette(index);
  for (const frame of range(FRAMES_PER_SAMPLE)) {
    writeDatasetFile(`gait/${Math.floor(index / 10)}/walk${index % 10}/${frame}.png`, silhouette);
    writeDatasetFile(`action/${getSplitName(index)}/class${index % 101}/clip${index}/${frame}.jpg`, image);
  }
}
