import { expect, test, vi } from "vitest";
import { UserError } from "../../src/core/errors.js";
import { validateDataset } from "../../src/data/validation.js";
import { openDataModule } from "../../src/train/data-module.js";

const recipe = { seed: 7, skipUnreadable: false };
const context = { teachers: [], device: "cpu", notify() {} };

/** Creates the hooks of a task whose samples are file names. The file "corrupt" is unreadable. */
function createHooks(trainingSamples) {
  const index = {
    terms: { samples: "samples" },
    fileKind: "files",
    splits: { train: trainingSamples, validation: [], test: ["test"] },
    holdoutSplits: [],
    getFileName: (sample) => sample,
    getIdentity: (sample) => ({ source: sample }),
    async readSample(sample) {
      if (sample === "corrupt") throw new UserError(`${sample}: cannot be decoded.`);
    },
  };
  return {
    loader: { [Symbol.asyncDispose]: vi.fn(async () => {}) },
    validateDataset: () => validateDataset(index, context.notify),
    selectEvalSplits: ({ readableSamples }) => ({ test: readableSamples.test }),
    logSummary() {},
    createPipeline: (samples) => ({
      recipe,
      validationSamples: [],
      getSampleId: (sample) => sample,
      getSamplePath: (sample) => sample,
      sampleBatch: (_step, sampleIndices) => sampleIndices.map((sampleIndex) => samples[sampleIndex]),
      loadAugmentedBatch: async (batchSamples, seedKeys) => ({ batchSamples, seedKeys }),
    }),
  };
}

test("openDataModule seeds each sample by step and index, and closes the loader on disposal", async () => {
  const hooks = createHooks(["a", "b"]);
  const dataModule = await openDataModule(recipe, context, hooks);
  expect(dataModule).toMatchObject({ trainingSampleCount: 2, evaluationPaths: ["test"], validate: undefined });
  expect(await dataModule.loadBatch(3, [1])).toEqual({ batchSamples: ["b"], seedKeys: [[7, "augment", 3, 1]] });
  expect(hooks.loader[Symbol.asyncDispose]).not.toHaveBeenCalled();
  await dataModule[Symbol.asyncDispose]();
  expect(hooks.loader[Symbol.asyncDispose]).toHaveBeenCalledOnce();
});

test("openDataModule closes the loader if a file is unreadable, and ends the error with the context's hint", async () => {
  const hooks = createHooks(["a", "corrupt"]);
  const pendingModule = openDataModule(recipe, { ...context, unreadableFileHint: "Restore them" }, hooks);
  await expect(pendingModule).rejects.toThrow("1 of 3 files cannot be read. Restore them:\n  corrupt:");
  expect(hooks.loader[Symbol.asyncDispose]).toHaveBeenCalledOnce();
});
