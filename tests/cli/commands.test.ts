import { cpSync, existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import sharp from "sharp";
import { describe, expect, test } from "vitest";
import { parse } from "yaml";
import { SKELETONS } from "../../src/runtime/pose/skeleton.js";
import { runCli, runCliJson } from "../support/cli.js";
import { createBlankJpeg, createCocoFile, writeTempFiles } from "../support/pose-data.js";
import { createSyntheticPoseDirectory } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";

const cwd = createTempDirectory();
const data = await createSyntheticPoseDirectory();
const imagePath = join(data, "images/test/1.jpg");
const trainArgs = ["pose", "--data", data, "--model", "hourglass-1x16", "--size", 64, "--batch", 4, "--steps", 3];
const { model, out } = runCliJson(["train", ...trainArgs, "--lr", "1e-2", "--set", "augment.degrees=10"], { cwd });
const runJson = (...args) => runCliJson(args, { cwd });
const NO_DETECTOR_ARGS = ["--detector", "none"];
const categories = [{ id: 1, keypoints: ["tail", "snout", "paw"] }];
const otherSkeletonData = writeTempFiles({
  "train.json": createCocoFile({ categories }),
  "a.jpg": await createBlankJpeg(200, 100),
});

test("train and distill create a new directory under runs/, with the recipe from their flags", () => {
  expect(out).toBe("runs/hourglass-1x16");
  const recipe = parse(readFileSync(join(cwd, out, "recipe.yaml"), "utf8"));
  expect(recipe).toMatchObject({ steps: 3, optimizer: { lr: 0.01 }, augment: { degrees: 10, scale: 0.25 } });
  expect(runJson("distill", ...trainArgs, "--teacher", model, "--alpha", 0.9).out).toBe("runs/hourglass-1x16-2");
});

test("eval prints a table to stdout, and log messages to stderr", () => {
  const { stdout, stderr } = runCli(["eval", model, "--data", data], { cwd });
  expect(stdout).toMatch(/^In percent, on the test data \(7 samples\):\n\n +ap +ap50/);
  expect(stderr).toBe("COCO data.\n");
});

test("eval --boxes crops by the detected boxes", () => {
  const boxes = join(createTempDirectory(), "boxes.json");
  writeFileSync(
    boxes,
    JSON.stringify([1, 2].map((id) => ({ image_id: id, category_id: 1, bbox: [9, 9, 99, 99], score: 1 }))),
  );
  expect(runJson("eval", model, "--data", data, "--boxes", boxes).samples).toBe(2);
});

describe("predict", () => {
  test("names each joint, and draws to a file or to a directory tree that matches the input's", async () => {
    const { results } = runJson("predict", model, imagePath, "--draw", "one.png", ...NO_DETECTOR_ARGS);
    expect(results[0].people[0].keypoints.map(({ name }) => name)).toEqual(SKELETONS.lsp.joints);
    runJson("predict", model, imagePath, "--draw", "one.png", ...NO_DETECTOR_ARGS);
    expect(await sharp(join(cwd, "one.png")).metadata()).toMatchObject({ width: 128, height: 128 });
    expect(runJson("predict", model, join(data, "images"), "--draw", "all", ...NO_DETECTOR_ARGS).results).toHaveLength(
      37,
    );
    for (const split of ["train", "val", "test"]) expect(existsSync(join(cwd, "all", split, "1.jpg"))).toBe(true);
  });

  test("returns the same pose regardless of image format, alpha channel and EXIF rotation", async () => {
    const directory = createTempDirectory();
    const createSourceImage = () => sharp(imagePath).resize(96, 128).png();
    const pixels = await createSourceImage().toBuffer();
    await sharp(pixels).toFile(join(directory, "1 plain.png"));
    await sharp(pixels).ensureAlpha().toFile(join(directory, "2 alpha.PNG"));
    await sharp(pixels).webp({ lossless: true }).toFile(join(directory, "3 (é).webp"));
    await sharp(pixels).rotate(270).withMetadata({ orientation: 6 }).toFile(join(directory, "10 rotated.png"));
    writeFileSync(join(directory, "._1 plain.png"), "junk");
    const { results } = runJson("predict", model, directory, "--device", "cpu", ...NO_DETECTOR_ARGS);
    expect(results.map(({ input }) => Number.parseInt(input.slice(directory.length + 1), 10))).toEqual([1, 2, 3, 10]);
    const getCoordinates = ({ people }) => people[0].keypoints.map(({ x, y }) => [x, y]);
    for (const result of results) expect(getCoordinates(result)).toEqual(getCoordinates(results[0]));
  });
});

test("doctor lists the CPU and its precision", () => {
  expect(runJson("doctor").devices).toContainEqual({ name: "cpu", precision: expect.stringMatching(/float/) });
});

test.each([[["pose", "--batch", 1, "--job", "infer"]], [[model]]])("bench %j reports its measurements", (args) => {
  const result = runJson("bench", ...args);
  expect(result).toMatchObject({ job: "infer", batch: 1 });
  expect(result.samplesPerSecond).toBeCloseTo(1000 / result.stepMs);
  for (const measurement of [result.stepMs, result.firstStepSeconds, result.peakMb])
    expect(measurement).toBeGreaterThan(0);
});

test("demo trains three models, reports that its data is synthetic, and writes an image", () => {
  const { status, stdout, stderr } = runCli(["demo", "--steps", 2, "--out", "demo-output"], { cwd });
  expect(stdout).toMatch(/control was trained on 8 .*synthetic.*\nteacher .*\ncontrol .*\nstudent /s);
  expect(stderr).toMatch(/16 people to train on.* 8 people to train on.*\n16 unlabelled/s);
  expect([status, existsSync(join(cwd, "demo-output/results.png"))]).toEqual([0, true]);
});

test("run executes a script with lissom/engine and its arguments, and propagates failure", () => {
  const script = join(createTempDirectory(), "script.ts");
  writeFileSync(
    script,
    `import { tensor } from "lissom/engine";
     const numbers: number[] = process.argv.slice(3).map(Number);
     setTimeout(() => console.log(process.argv[2], tensor(numbers).sum().item()), 50);
     if (numbers.length === 0) process.exitCode = 3;`,
  );
  expect(runCli(["run", script, "--sum", 2, 3])).toMatchObject({ status: 0, stdout: "--sum 5\n" });
  expect(runCli(["run", script, "--sum"]).status).toBe(1);
});

describe("a user error prints one message and exits with status 2", () => {
  writeFileSync(join(cwd, "notes.txt"), "not a model");
  writeFileSync(join(cwd, "empty-export.ts"), "export default () => ({})");
  writeFileSync(join(cwd, "broken.ts"), "export default (");
  mkdirSync(join(cwd, "empty"));
  cpSync(imagePath, join(cwd, "photos/me.jpg"));

  test.each([
    [["trian"], /unknown command 'trian'.*train/s],
    [["train", "pose", "--stpes", 5], /unknown option '--stpes'.*--steps/s],
    [["train", "poze", "--data", data], /no task "poze". Did you mean "pose"/],
    [["train", "pose"], /--data/],
    [["train", "pose", "--data", "missing"], /missing: no such file or directory/],
    [["train", "pose", "--data", "empty"], /empty: /],
    [["train", ...trainArgs, "--steps", "many"], /--steps.*must be a number/],
    [["train", ...trainArgs, "--batch", 0], /"batch": too small/],
    [["train", ...trainArgs, "--epochs", 1], /steps and epochs each set the run length/],
    [["train", ...trainArgs, "--size", 100], /multiples of 64.*--size/],
    [["train", ...trainArgs, "--batch", 1], /--batch/],
    [["train", ...trainArgs, "--device", "tpu"], /no device "tpu"/],
    [["train", ...trainArgs, "--recipe", "papr-lsp"], /Did you mean "paper-lsp"/],
    [["train", ...trainArgs, "--method", "fdp"], /Did you mean "fpd"/],
    [["train", ...trainArgs, "--set", "loss.alfa=1"], /Did you mean "alpha"/],
    [["train", ...trainArgs, "--out", "notes.txt"], /notes.txt: this is a file/],
    [["train", ...trainArgs, "--out", out], /lissom resume/],
    [["distill", ...trainArgs], /--teacher/],
    [["distill", ...trainArgs, "--teacher", "notes.txt"], /notes.txt: /],
    [["distill", "pose", "--data", otherSkeletonData, "--teacher", model], /teacher .* has no joint named tail/],
    [["resume", "empty"], /empty: there is no run here/],
    [["eval", out, "--data", data], /is a run directory. Pass its model file/],
    [["eval", join(out, "checkpoint.safetensors"), "--data", data], /this is a checkpoint, not a model/],
    [["score", "pose", "--data", data, "--predictions", "notes.txt"], /notes.txt: this is not valid JSON/],
    [["import", "pose", "notes.txt", "--out", "new.safetensors"], /notes.txt: /],
    [["predict", model, "notes.txt", ...NO_DETECTOR_ARGS], /notes.txt: cannot be read as an image/],
    [["predict", model, "photos", "--draw", "photos"], /would replace photos\/me.jpg/],
    [["predict", model, imagePath, "--draw", "photos/me.jpg"], /would replace photos\/me.jpg/],
    [["train", ...trainArgs, "--set", "schedule.milestones=[0.5]"], /requires "schedule.name" to be step/],
    [["train", ...trainArgs, "--model", "empty-export.ts"], /empty-export.ts: .*"heatmaps"/],
    [["train", ...trainArgs, "--method", "empty-export.ts"], /empty-export.ts: its function must return/],
    [["train", ...trainArgs, "--method", "broken.ts"], /broken.ts: the module failed to load/],
    [["predict", model, imagePath, imagePath, "--draw", "both.png"], /Pass a directory/],
    [["bench", "pose", "--job", "sleep"], /"job": expected one of/],
  ])("%#: %s", (args, message) => {
    const { status, stdout, stderr } = runCli(args, { cwd });
    expect(stderr).toMatch(message);
    expect(stderr).not.toMatch(/\n +at /);
    expect([status, stdout, stderr.match(/^error: /gm).length]).toEqual([2, "", 1]);
  });
});
