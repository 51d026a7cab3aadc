import { writeFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { expect, test } from "vitest";
import { resolveRecipe } from "../../src/tasks/recipe-resolution.js";
import { listTaskSpecs } from "../../src/tasks/registry.js";
import { assertRunDirectoryWritable } from "../../src/train/run-directory.js";
import { createTempDirectory } from "../support/temp-directory.js";

function writeRecipeFile(text, name = "recipe.yaml") {
  const path = join(createTempDirectory(), name);
  writeFileSync(path, text);
  return path;
}

test("published recipes train on the whole split and keep their last weights", async () => {
  for (const { name: task, recipeSpec } of listTaskSpecs()) {
    for (const name of Object.keys(recipeSpec.presets)) {
      expect(await resolveRecipe(task, name, {}), name).toMatchObject({ select: "last", holdOut: 0 });
    }
  }
});

test("gait's published recipes keep OpenGait's sampling, augmentation and optimizer", async () => {
  expect(await resolveRecipe("gait", "gait3d", {})).toMatchObject({
    batch: 128,
    steps: 60_000,
    sampling: { order: "ordered", slack: 4 },
    augment: { perspectiveChance: 0.2, mirrorChance: 0.2, rotateChance: 0.2 },
    optimizer: { name: "sgd", lr: 0.1, momentum: 0.9, weightDecay: 5e-4 },
  });
});

test("overrides change single keys of a preset, and a run length replaces that of the preset", async () => {
  const recipe = await resolveRecipe("pose", "paper-lsp", { steps: 5, optimizer: { lr: 0.1 }, seed: undefined });
  expect(recipe).toMatchObject({
    steps: 5,
    seed: 0,
    optimizer: { name: "rmsprop", lr: 0.1 },
    loss: { reduction: "sum" },
  });
  expect(recipe.epochs).toBeUndefined();
});

test("YAML and JSON give the same recipe, also as Windows saves them", async () => {
  const yaml = writeRecipeFile("\uFEFFsize: 256x192\r\noptimizer:\r\n  lr: 1e-3  \r\n\r\n");
  const json = writeRecipeFile(
    '\uFEFF{\r\n\t"size": {"width": 192, "height": 256},\r\n\t"optimizer": {"lr": 0.001}\r\n}',
    "r.json",
  );
  const recipe = await resolveRecipe("pose", yaml, {});
  expect(recipe).toMatchObject({ size: { height: 256, width: 192 }, optimizer: { lr: 0.001 } });
  expect(await resolveRecipe("pose", json, {})).toEqual(recipe);
});

test("paths are relative to the recipe file's directory, and in options to the working directory", async () => {
  const file = writeRecipeFile("data: photos\nmodel: ./net.ts\nskeleton: coco");
  expect(await resolveRecipe("pose", file, { init: "start.safetensors" })).toMatchObject({
    data: [join(dirname(file), "photos")],
    model: join(dirname(file), "net.ts"),
    skeleton: "coco",
    init: resolve("start.safetensors"),
  });
});

test.each([
  ["stpes: 5", 'unknown key "stpes". Did you mean "steps"?'],
  ["loss: {alpah: 1}", 'unknown key "loss.alpah". Did you mean "alpha"?'],
  ["optimizer: {weight_decay: 1}", 'Did you mean "weightDecay"?'],
  ["loss: {alpha: 2}", '"loss.alpha": too big'],
  ["optimizer:\n  lr: 0,001", '"optimizer.lr": expected number'],
  ["schedule: {milestones: [90]}", "expected a fraction of the run"],
  ["steps: 5\nepochs: 5", "steps and epochs each set the run length"],
  ["steps: 5\nsteps: 6", "not valid YAML or JSON"],
  ["size: big", '"size": '],
  ["", "a recipe must be a mapping"],
])("%j is rejected with the name of the file", async (text, message) => {
  const file = writeRecipeFile(text);
  const error = await resolveRecipe("pose", file, {}).catch((thrown) => thrown);
  expect(error.message).toContain(`${file}: `);
  expect(error.message).toContain(message);
});

test("partition is resolved as a path even without a slash", async () => {
  const file = writeRecipeFile("partition: splits");
  expect((await resolveRecipe("action", file, {})).partition).toBe(join(dirname(file), "splits"));
});

test("assertRunDirectoryWritable accepts a Hub model as an input, and protects a teacher's directory", () => {
  const out = dirname(writeRecipeFile("", "model.safetensors"));
  expect(() => assertRunDirectoryWritable(out, true, ["hf:owner/name"])).not.toThrow();
  expect(() => assertRunDirectoryWritable(out, false, ["hf:owner/name"])).toThrow("pass --overwrite");
  expect(() => assertRunDirectoryWritable(out, true, [out])).toThrow("is an input of the run");
});
