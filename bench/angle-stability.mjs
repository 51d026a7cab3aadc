// Measures how much a knee angle changes on a still image when the person's box shifts.
// Usage: node bench/angle-stability.mjs MODEL.onnx LSP_DIRECTORY
import { join } from "node:path";
import { median } from "es-toolkit";
import { mean, range } from "../dist/core/math.js";
import { Random } from "../dist/core/random.js";
import { readImage } from "../dist/media/images.js";
import { loadModel } from "../dist/runtime/node/index.js";
import { CROP_PADDING_FACTOR } from "../dist/runtime/pose/estimator.js";

const FIRST_TEST_IMAGE = 1001;
const IMAGE_COUNT = 50;
const SHIFT_COUNT = 20;
/** The maximum shift along each axis, as a fraction of the box's size along it. */
const MAX_SHIFT = 0.05;

function computeStandardDeviation(values) {
  const center = mean(values);
  return Math.sqrt(mean(values.map((value) => (value - center) ** 2)));
}

const [modelPath, lspDirectory] = process.argv.slice(2);
const model = await loadModel(modelPath);
const deviations = [];
for (const imageIndex of range(IMAGE_COUNT)) {
  const path = join(lspDirectory, "images", `im${FIRST_TEST_IMAGE + imageIndex}.jpg`);
  const image = await readImage(path);
  const [width, height] = [image.width, image.height].map((length) => length / CROP_PADDING_FACTOR);
  const random = new Random(imageIndex);
  const boxes = range(SHIFT_COUNT).map(() => ({
    x: (image.width - width) / 2 + width * random.uniform(-MAX_SHIFT, MAX_SHIFT),
    y: (image.height - height) / 2 + height * random.uniform(-MAX_SHIFT, MAX_SHIFT),
    width,
    height,
  }));
  const people = await model.estimate(path, { boxes, flip: false });
  const angles = people.flatMap((person) => person.angles.left_knee ?? []);
  // An image whose knee has an angle in under half of the crops counts as unstable.
  deviations.push(2 * angles.length >= SHIFT_COUNT ? computeStandardDeviation(angles) : Infinity);
}
await model.dispose();
const unmeasuredCount = deviations.filter((deviation) => deviation === Infinity).length;
console.log(`Median standard deviation of the left knee angle: ${median(deviations).toFixed(2)}°`);
console.log(`${unmeasuredCount} of ${IMAGE_COUNT} images have no confident angle.`);
