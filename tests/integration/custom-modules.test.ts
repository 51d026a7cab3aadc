import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { readLog, runCli } from "../support/cli.js";
import { createSyntheticPoseDirectory, getExamplePath } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";

const EXAMPLE_FILES = ["tiny-model.ts", "feature-loss.ts", "own-dataset.ts", "own-parts.ts"];

/** Writes a synthetic pose dataset in the format that own-dataset.ts reads, and returns its path. */
async function writeJsonlPoseDataset() {
  const directory = await createSyntheticPoseDirectory({ train: 10, validation: 0, test: 4 });
  const lines = ["train", "test"].flatMap((split) => {
    const { annotations, categories } = JSON.parse(
      readFileSync(join(directory, `annotations/person_keypoints_${split}.json`), "utf8"),
    );
    return annotations.map(({ image_id, keypoints }) => {
      const joints = categories[0].keypoints.map((name, joint) => [name, keypoints.slice(3 * joint, 3 * joint + 2)]);
      return JSON.stringify({ picture: `images/${split}/${image_id}.jpg`, split, joints: Object.fromEntries(joints) });
    });
  });
  writeFileSync(join(directory, "poses.jsonl"), `\ufeff${lines.join("\r\n")}\r\n`);
  return join(directory, "poses.jsonl");
}

test("a script compares a custom model and loss on a custom dataset", async () => {
  const out = createTempDirectory();
  const env = { ...process.env, POSES: await writeJsonlPoseDataset() };
  const { stdout, stderr } = runCli(["run", getExamplePath("own-parts.ts"), out, 2, 1], { env });
  expect(stdout, stderr).toMatch(/^fpd: pck [\d.]+, \w.*\nfeature-loss: pck [\d.]+, \w.*\n$/);
  const { samples, students } = JSON.parse(readFileSync(join(out, "comparison.json"), "utf8"));
  expect([samples, students[1].architecture]).toEqual([4, "custom"]);
  const { terms } = readLog(join(out, students[1].runs[0].folder)).find(({ type }) => type === "step");
  expect(Object.keys(terms)).toEqual(["labels", "features"]);
});

test.each(EXAMPLE_FILES)("%s is under 60 lines", (name) => {
  expect(readFileSync(getExamplePath(name), "utf8").split("\n").length).toBeLessThan(60);
});
