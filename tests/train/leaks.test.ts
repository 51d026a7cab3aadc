import { cpSync, mkdirSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { describe, expect, test } from "vitest";
import { createInitialModel } from "../../dist/experiments/initial-model.js";
import { evaluatePoseModel } from "../../dist/tasks/pose/evaluate.js";
import { checkPoseDataset } from "../../dist/tasks/pose/validation.js";
import { resolveRecipe } from "../../dist/tasks/recipe-resolution.js";
import { loadTask } from "../../dist/tasks/registry.js";
import { openTrainingData } from "../../dist/train/unlabelled.js";
import { range } from "../../src/core/math.js";
import { createFloat32Array } from "../../src/core/ndarray.js";
import { fromPixels } from "../../src/media/canvas.js";
import { createCocoAnnotation, createCocoFile } from "../support/pose-data.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { createTexture } from "../support/textures.js";

const IMAGE_SIZE = 200;

async function writeTexture(path, seed, { shift = 0, size = IMAGE_SIZE } = {}) {
  mkdirSync(dirname(path), { recursive: true });
  const region = { left: shift, top: 0, width: IMAGE_SIZE, height: IMAGE_SIZE };
  await fromPixels(createTexture(seed, 220)).extract(region).resize(size, size).toFile(path);
}

/** Writes a COCO file for each key of `splits`. An image is [name, texture seed, shift in pixels]. */
async function writePoseDataset(splits) {
  const directory = createTempDirectory();
  for (const [split, entries] of Object.entries(splits)) {
    await Promise.all(
      entries.map(([name, seed, shift]) => writeTexture(join(directory, "images", name), seed, { shift })),
    );
    const images = entries.map(([name], id) => ({ id, file_name: name, width: IMAGE_SIZE, height: IMAGE_SIZE }));
    const annotations = images.map(({ id }) => createCocoAnnotation({ id, image_id: id, bbox: [25, 25, 150, 150] }));
    writeFileSync(join(directory, `${split}.json`), JSON.stringify(createCocoFile({ images, annotations })));
  }
  return directory;
}

const listPhotos = (seeds, prefix = "photo") => seeds.map((seed) => [`${prefix}${seed}.jpg`, seed]);

const BASE_OPTIONS = {
  pose: { model: "hourglass-1x8", size: 64, detector: "none" },
  action: { model: "edgenet-w4", size: 24, frames: 2, stride: 1 },
};

/** Opens the data of a run. Returns its untrained model, which can be a teacher, and optionally that model's leaks. */
async function openRunData(taskName, options, { teachers = [], shouldEvaluate = false } = {}) {
  const task = await loadTask(taskName);
  const notes = [];
  const notify = ({ text }) => text && notes.push(text);
  const recipe = await resolveRecipe(taskName, undefined, { ...BASE_OPTIONS[taskName], ...options });
  await using dataModule = await openTrainingData(task, recipe, { teachers, device: "cpu", notify });
  const initialModel = await createInitialModel(task, dataModule.card, dataModule.recipe, undefined, notify);
  const model = { ...initialModel, path: "teacher" };
  const { leaks } = shouldEvaluate ? await dataModule.test(model) : {};
  return { model, notes, leaks, evaluatedNames: dataModule.evaluationPaths.map((path) => basename(path)) };
}

async function checkPoseSplits(data) {
  await using dataset = await checkPoseDataset(await resolveRecipe("pose", undefined, { data }), () => {});
  return dataset.report;
}

describe("pose", () => {
  test("a holdout keeps adjacent frames together, unlike split version 1", async () => {
    const frames = range(24).map((index) => [`frame_${index}.jpg`, Math.floor(index / 4), index % 4]);
    const data = await writePoseDataset({ labels: frames });
    const { readableSamples, leaks } = await checkPoseSplits(data);
    expect([readableSamples.validation.length, leaks]).toEqual([4, []]);
    const legacyRun = await openRunData("pose", { data, splitVersion: 1 }, { shouldEvaluate: true });
    expect(legacyRun.leaks).toEqual([expect.stringMatching(/frame_.*in both the training and the validation data/)]);
  });

  test("a dataset of one video holds out its last frames, and reports the leak", async () => {
    const data = await writePoseDataset({ labels: listPhotos(range(11), "squat_frame_") });
    const { readableSamples, leaks } = await checkPoseSplits(data);
    expect(readableSamples.validation.map(({ image }) => basename(image))).toEqual(["squat_frame_10.jpg"]);
    expect(leaks).toMatchObject([{ splits: ["train", "validation"], shared: ["squat"] }]);
  });

  test("check finds a Roboflow source and a near-duplicate in given splits", async () => {
    const data = await writePoseDataset({
      train: [
        ["gym1_jpg.rf.a0.jpg", 0],
        ["gym2_jpg.rf.a1.jpg", 1],
      ],
      valid: [
        ["gym1_jpg.rf.b0.jpg", 2],
        ["next.jpg", 1, 1],
        ["gym9_jpg.rf.b1.jpg", 3],
      ],
    });
    expect((await checkPoseSplits(data)).leaks).toMatchObject([{ shared: ["gym1", join(data, "images/next.jpg")] }]);
  });

  test("eval and distill recognize renamed training images", async () => {
    const { model } = await openRunData("pose", {
      data: await writePoseDataset({ labels: listPhotos([0, 1, 2]) }),
      holdOut: 0,
    });
    const data = await writePoseDataset({ train: listPhotos([0], "new"), val: listPhotos([1, 2, 3], "new") });
    const jointCount = model.card.skeleton.joints.length;
    const run = async ({ shape: [batch] }) =>
      createFloat32Array(new Float32Array(batch * jointCount * 256), [batch, jointCount, 16, 16]);
    const context = { hardware: { device: "cpu", precision: "float32" }, notify() {} };
    const evaluation = await evaluatePoseModel({ card: model.card, run }, { data: [data] }, context);
    expect(evaluation.leaks).toEqual([expect.stringMatching(/^The model was trained on 2 of the 3 evaluated people/)]);
    const { leaks, notes } = await openRunData("pose", { data }, { teachers: [model], shouldEvaluate: true });
    expect(leaks).toEqual([expect.stringMatching(/^teacher was trained on 2 of the 3/)]);
    expect(notes).toContain(leaks[0]);
  });

  test("the originals of validation images are dropped from unlabelled data, except in split version 1", async () => {
    const data = await writePoseDataset({ train: listPhotos([0]), val: listPhotos([1, 2]) });
    const unlabelled = createTempDirectory();
    for (const seed of range(4)) await writeTexture(join(unlabelled, `original${seed}.png`), seed, { size: 400 });
    const options = { data, unlabelled, locatePeople: false };
    const { notes } = await openRunData("pose", options);
    expect(notes).toContain("2 unlabelled samples are excluded, because they are also evaluation data.");
    expect((await openRunData("pose", { ...options, splitVersion: 1 })).notes).toContain("4 unlabelled samples.");
  });
});

test("action: an added subject moves no training clip to the holdout, and a teacher's clips are recognized", async () => {
  async function writeSubject(directory, subject) {
    for (const label of ["walk", "bend"]) {
      const getFramePath = (frame) => join(directory, label, `${subject}_${label}`, `${frame}.jpg`);
      await Promise.all(
        range(2).map((frame) => writeTexture(getFramePath(frame), `${subject}${label}${frame}`, { size: 32 })),
      );
    }
  }
  const [data, grownData] = [createTempDirectory(), createTempDirectory()];
  for (const subject of ["ann", "ben", "cy", "di", "ed"]) await writeSubject(data, subject);
  cpSync(data, grownData, { recursive: true });
  await writeSubject(grownData, "flo");
  const { model, evaluatedNames } = await openRunData("action", { data });
  const runOptions = { teachers: [model], shouldEvaluate: true };
  const grownRun = await openRunData("action", { data: grownData }, runOptions);
  expect([...evaluatedNames, "flo_bend", "flo_walk"]).toEqual(expect.arrayContaining(grownRun.evaluatedNames));
  expect(grownRun.leaks).toBeUndefined();
  const { leaks } = await openRunData("action", { data: grownData, holdOut: 0.5 }, runOptions);
  expect(leaks).toEqual([expect.stringMatching(/^teacher was trained on \d of the 6 evaluated clips/)]);
});
