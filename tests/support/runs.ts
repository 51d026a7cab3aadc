import { createHash } from "node:crypto";
import { join } from "node:path";
import { getByteView } from "../../src/core/ndarray.js";
import { readSafetensors } from "../../src/formats/safetensors.js";
import { writeSyntheticPoseDataset } from "../../src/tasks/pose/demo/synthetic.js";
import { createTempDirectory } from "./temp-directory.js";

/** A run that takes a second or two. It uses the CPU, because only that is bitwise reproducible. */
export const TINY_POSE_RECIPE = {
  model: "hourglass-1x16",
  size: 64,
  batch: 4,
  steps: 12,
  validateEvery: 6,
  device: "cpu",
};

export const getExamplePath = (name) => join(import.meta.dirname, "../../examples", name);

export async function createSyntheticPoseDirectory(counts = { train: 24, validation: 6, test: 7 }, seed = 0) {
  const directory = createTempDirectory();
  await writeSyntheticPoseDataset(directory, counts, seed);
  return directory;
}

export async function computeWeightDigest(path) {
  const { tensors } = await readSafetensors(path);
  const hash = createHash("sha256");
  for (const key of Object.keys(tensors).sort()) hash.update(key).update(getByteView(tensors[key]));
  return hash.digest("hex");
}

export async function readModelCard(path) {
  return JSON.parse((await readSafetensors(path)).metadata.header).card;
}
