import { cpSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { resume, train } from "../../dist/api/index.js";
import { readSafetensors } from "../../src/formats/safetensors.js";
import { LEGACY_INPUT_WRITERS } from "../fixtures/legacy-inputs/data.js";
import { computeRelativeError } from "../support/golden.js";
import { getFixturePath } from "../support/released-fixtures.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

async function copyLegacyRun(task) {
  const directory = createTempDirectory();
  const [run, data] = ["run", "data"].map((name) => join(directory, name));
  cpSync(getFixturePath("legacy-inputs", task), run, { recursive: true });
  cpSync(getFixturePath(task, "network.ts"), join(directory, "network.ts"));
  await LEGACY_INPUT_WRITERS[task](data);
  return { run, data };
}

test.each(["pose", "action"])("a released %s run resumes on files that a new run reads differently", async (task) => {
  const { run } = await copyLegacyRun(task);
  const readWeight = async (name, prefix = "") =>
    (await readSafetensors(join(run, `${name}.safetensors`))).tensors[`${prefix}conv.weight`].data;
  const savedWeight = await readWeight("checkpoint", "state/model/");
  const readUpdate = async (name) => [...(await readWeight(name))].map((value, index) => value - savedWeight[index]);
  const messages = [];
  await resume(run, { onEvent: ({ text }) => messages.push(text) });
  expect(messages).toContainEqual(expect.stringContaining("from step 3"));
  expect(computeRelativeError(await readUpdate("model"), await readUpdate("expected"))).toBeLessThan(1e-3);
});

test("a new run on those files is rejected", async () => {
  const { data } = await copyLegacyRun("pose");
  const options = { data, model: "hourglass-1x16", splitVersion: 1, out: createTempDirectory() };
  await expect(train("pose", options)).rejects.toThrow(/data.yaml: this is not UTF-8/);
});
