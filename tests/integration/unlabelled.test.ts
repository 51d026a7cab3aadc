import { cpSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { check, compare, distill, resume, train } from "../../dist/api/index.js";
import { range } from "../../src/core/math.js";
import { listImages, readImage } from "../../src/media/images.js";
import { writeVideo } from "../../src/media/video-writer.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { readLog } from "../support/cli.js";
import { writeHumanSegModel } from "../support/onnx-networks.js";
import { computeWeightDigest, createSyntheticPoseDirectory, readModelCard, TINY_POSE_RECIPE } from "../support/runs.js";
import { createTiledBackground, drawWalkingPerson } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const readLogMessages = ({ out }) =>
  readLog(out)
    .flatMap(({ text }) => text ?? [])
    .join("\n");
const readFirstLosses = ({ out }) => readLog(out).find(({ terms }) => terms).terms;
const runBriefly = (command, task, options) =>
  command(task, { device: "cpu", steps: 2, validateEvery: 2, ...options, out: createTempDirectory() });

describe("pose", async () => {
  const data = await createSyntheticPoseDirectory({ train: 8, validation: 2, test: 3 });
  const unlabelled = await createSyntheticPoseDirectory({ train: 12, validation: 1, test: 1 }, 1);
  const baseOptions = { ...TINY_POSE_RECIPE, steps: 2 };
  const teacher = (await runBriefly(train, "pose", { ...baseOptions, data, steps: 4 })).model;
  const distillOptions = { ...baseOptions, teacher, detector: "none" };

  test("compare with unlabelled images gives the same control and student as separate runs", async () => {
    const options = { ...distillOptions, data, unlabelled };
    const { out } = await runBriefly(compare, "pose", { ...options, seeds: 1 });
    const digests = await Promise.all(
      readdirSync(out, { recursive: true })
        .filter((name) => name.endsWith("/model.safetensors"))
        .sort()
        .map((name) => computeWeightDigest(join(out, name))),
    );
    const separateRuns = [
      await runBriefly(train, "pose", { ...baseOptions, data }),
      await runBriefly(distill, "pose", options),
      await runBriefly(distill, "pose", { ...baseOptions, data, teacher }),
    ];
    const [control, student, labelledOnly] = await Promise.all(
      separateRuns.map(({ model }) => computeWeightDigest(model)),
    );
    expect(digests).toEqual([control, student]);
    expect(student).not.toBe(labelledOnly);
  });

  test("check previews the teacher on unlabelled data, and lists unreadable files", async () => {
    const unreadablePath = join(createTempDirectory(), "broken.jpg");
    writeFileSync(unreadablePath, "not an image");
    const options = { teacher, detector: "none", unlabelled: [unlabelled, unreadablePath], out: createTempDirectory() };
    const result = await check("pose", options);
    expect(result).toMatchObject({
      unlabelled: { samples: 14, files: 15, previewed: 14 },
      problems: [{ file: unreadablePath }],
    });
    expect((await readImage(result.sheet)).height).toBeGreaterThan(4 * 304);
    await expect(check("gait", { unlabelled })).rejects.toThrow(/cannot preview unlabelled gait data/);
    await expect(check("pose", { data, boxes: "boxes.json" })).rejects.toThrow(
      /--boxes locates the people in --unlabelled/,
    );
  });

  test("distill excludes evaluation images and duplicates, and resume rejects changed unlabelled data", async () => {
    const unlabelledDirectory = createTempDirectory();
    const images = await listImages(unlabelled);
    for (const [index, image] of [images[0], ...images.slice(0, 4)].entries())
      cpSync(image, join(unlabelledDirectory, `${index}.jpg`));
    const student = await runBriefly(distill, "pose", {
      ...distillOptions,
      data,
      unlabelled: [unlabelledDirectory, data],
    });
    expect(readLogMessages(student)).toMatch(
      /^Skipped 1 unlabelled images as near-duplicates.*\n5 unlabelled samples are excluded.*\n12 unlabelled samples/m,
    );
    rmSync(join(unlabelledDirectory, "4.jpg"));
    await expect(resume(student.out)).rejects.toThrow("the unlabelled data has changed");
  });

  test("distill trains and evaluates on person crops from a video, and shows them in the report", async () => {
    const video = join(createTempDirectory(), "walk.mp4");
    await writeVideo(
      video,
      range(4).map((time) => drawWalkingPerson(createTiledBackground(), 20 + 30 * time, time)),
      3,
    );
    const student = await runBriefly(distill, "pose", { ...distillOptions, unlabelled: video, holdOut: 0 });
    expect([student.samples, readFirstLosses(student).teacher > 0]).toEqual([4, true]);
    const report = readFileSync(join(student.out, "report.html"), "utf8");
    // The barely trained teacher has no confident keypoint to compare with, so these are the two models' heatmaps.
    expect(report.match(/"data:image\/jpeg/g)).toHaveLength(8);
    expect(student.unusable).toMatch(/^100% of its keypoints score under 0.2/);
    expect(report).toContain("The model is unusable: 100%");
  });

  test("distill without labels uses the teacher's skeleton, and reports agreement with the teacher", async () => {
    const student = await runBriefly(distill, "pose", { ...distillOptions, unlabelled });
    expect(student).toMatchObject({
      split: "held-out unlabelled",
      samples: 2,
      metrics: { agreement: expect.any(Number) },
    });
    expect(readFirstLosses(student).labels).toBe(0);
    expect((await readModelCard(student.model)).skeleton).toEqual((await readModelCard(teacher)).skeleton);
    await expect(runBriefly(train, "pose", { data, unlabelled })).rejects.toThrow("--unlabelled requires a teacher");
    await expect(runBriefly(compare, "pose", { teacher, unlabelled })).rejects.toThrow(
      "compare requires labelled data",
    );
  });
});

describe("gait", async () => {
  const data = createTempDirectory();
  const unlabelled = createTempDirectory();
  await writeSyntheticGaitDataset(data, { subjectCount: 6, views: [90], sequencesPerView: 2, frameCount: 4 });
  await writeSyntheticGaitDataset(unlabelled, { subjectCount: 4, views: [60], sequencesPerView: 2, frameCount: 4 });
  const baseOptions = { model: "gaitbase-w2", batch: 4, walksEach: 2, frames: 2, holdOut: 0 };
  const teacher = (await runBriefly(train, "gait", { ...baseOptions, data })).model;

  test("distill applies the distillation losses to unlabelled sequences, and only those without labels", async () => {
    const semiSupervised = await runBriefly(distill, "gait", { ...baseOptions, data, teacher, unlabelled });
    expect(Object.keys(readFirstLosses(semiSupervised))).toEqual(["triplet", "identity", "decision", "boundary"]);
    expect(
      Object.keys(readFirstLosses(await runBriefly(distill, "gait", { ...baseOptions, teacher, unlabelled }))),
    ).toEqual(["decision", "boundary"]);
  });

  test("a feature method gives the same weights whether or not another student reads the teacher's logits", async () => {
    const options = { ...baseOptions, data, teacher, unlabelled };
    const { out } = await runBriefly(compare, "gait", { ...options, method: ["gaitkd", "rkd"], seeds: 1 });
    const { model } = await runBriefly(distill, "gait", { ...options, method: "rkd" });
    expect(await computeWeightDigest(join(out, "seed-0/rkd/model.safetensors"))).toBe(await computeWeightDigest(model));
  });

  test("distill extracts sequences from videos, and needs a segmenter only for a moving camera", async () => {
    const unlabelledDirectory = createTempDirectory();
    const writeTestVideo = (name, drawFrame) =>
      writeVideo(join(unlabelledDirectory, name), range(18).map(drawFrame), 25);
    for (const height of [44, 64])
      await writeTestVideo(`${height}.mp4`, (time) =>
        drawWalkingPerson(createTiledBackground(), 20 + 5 * time, time, { height }),
      );
    await writeTestVideo("pan.mp4", (time) => drawWalkingPerson(createTiledBackground(3 * time), 80, time));
    const options = { ...baseOptions, teacher, unlabelled: unlabelledDirectory };
    await expect(runBriefly(distill, "gait", options)).rejects.toThrow(/^1 of 3 sequences.*pan.mp4: the camera moves/s);
    const student = await runBriefly(distill, "gait", { ...options, segmenter: writeHumanSegModel() });
    expect(student).toMatchObject({ split: "training", samples: 3 });
    expect(readFirstLosses(student).boundary).toBeGreaterThan(0);
  });

  test("distill trains on all sequences if the holdout would have fewer than three", async () => {
    const student = await runBriefly(distill, "gait", { ...baseOptions, teacher, unlabelled, holdOut: 0.1 });
    expect(student).toMatchObject({ split: "training", samples: 8 });
  });

  test("agreement is 100 for a copy of the teacher, and lower for an untrained model", async () => {
    const options = { ...baseOptions, teacher, unlabelled, steps: 0 };
    expect((await runBriefly(distill, "gait", { ...options, init: teacher })).metrics).toEqual({ agreement: 100 });
    expect(
      (await runBriefly(distill, "gait", { ...options, model: "gaitbase-w1", seed: 1 })).metrics.agreement,
    ).toBeLessThan(100);
  });
});

describe("action", async () => {
  const data = createTempDirectory();
  const unlabelled = createTempDirectory();
  await writeSyntheticActionDataset(data, { train: 6, validation: 0, test: 6 }, { size: 32, frames: 2 });
  await writeSyntheticActionDataset(
    unlabelled,
    { train: 2, validation: 0, test: 0 },
    { size: 32, frames: 16, seed: 1 },
  );
  const baseOptions = { model: "edgenet-w4", size: 24, frames: 2, stride: 1, batch: 4, holdOut: 0 };
  const teacher = (await runBriefly(train, "action", { ...baseOptions, data, size: 28 })).model;

  test("distill divides a long unlabelled video into several samples, with or without labels", async () => {
    expect(
      readLogMessages(await runBriefly(distill, "action", { ...baseOptions, data, teacher, unlabelled, method: "kd" })),
    ).toMatch(/^4 unlabelled samples/m);
    const teacherCopy = await runBriefly(distill, "action", { teacher, unlabelled, init: teacher, steps: 0 });
    expect(teacherCopy.metrics).toEqual({ agreement: 100 });
    expect(
      readFirstLosses(await runBriefly(distill, "action", { ...baseOptions, teacher, unlabelled })).label,
    ).toBeGreaterThan(0);
  });
});
