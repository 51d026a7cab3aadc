import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { openActionDataset } from "../../../../src/tasks/action/datasets/open.js";
import { createTempDirectory } from "../../../support/temp-directory.js";

/** Creates a temporary directory with `emptyFiles`, and with `textFiles`, which maps names to contents. */
export function createFileTree(emptyFiles, textFiles = {}) {
  const root = createTempDirectory();
  for (const [name, text] of [...emptyFiles.map((name) => [name, ""]), ...Object.entries(textFiles)]) {
    mkdirSync(dirname(join(root, name)), { recursive: true });
    writeFileSync(join(root, name), text);
  }
  return root;
}

/** Opens `path` under `root`, and formats each sample as "path label", or "path start-end label" for a segment. */
export async function loadDatasetSummary(root, path = "", options = {}) {
  const notes = [];
  const dataset = await openActionDataset(join(root, path), {
    notify: ({ text }) => text && notes.push(text),
    ...options,
  });
  const formatSamples = (samples) =>
    samples?.map(({ path, start, end, label }) =>
      [relative(root, path), ...(start === undefined ? [] : [`${start}-${end}`]), label].join(" "),
    );
  const { train, validation, test } = dataset;
  const groups = [train, validation ?? [], test ?? []].flat().map(({ group }) => group);
  return {
    ...dataset,
    train: formatSamples(train),
    validation: formatSamples(validation),
    test: formatSamples(test),
    groups,
    notes,
  };
}
