import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { describe, expect, onTestFinished, test } from "vitest";
import { compare, distill, report, train } from "../../dist/api/index.js";
import { sum } from "../../src/core/math.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { CHROMIUM, launchChromium, openPage } from "../support/chromium.js";
import { runCli, runCliJson } from "../support/cli.js";
import { createSyntheticPoseDirectory, TINY_POSE_RECIPE } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const UNESCAPED_NAME = `"><img src=x onerror=alert(1)>&amp; é`;
const readReportHtml = ({ out }) => readFileSync(join(out, "report.html"), "utf8");
const readReportData = ({ out }) => JSON.parse(readFileSync(join(out, "findings.json"), "utf8"));
const findFigure = (run, title) => readReportData(run).exhibits.find((figure) => figure.title.startsWith(title));

/** Trains a teacher, and distills a student into a directory whose name requires HTML escaping. */
async function trainTeacherAndStudent(task, settings, teacherModel) {
  const teacher = await train(task, { ...settings, model: teacherModel, device: "cpu", out: createTempDirectory() });
  const student = await distill(task, {
    ...settings,
    teacher: teacher.model,
    device: "cpu",
    out: join(createTempDirectory(), UNESCAPED_NAME),
  });
  return { teacher, student };
}

const poseData = await createSyntheticPoseDirectory();
const gaitData = createTempDirectory();
const actionData = createTempDirectory();
await writeSyntheticGaitDataset(gaitData, { subjectCount: 6, views: [60, 90], sequencesPerView: 2, frameCount: 4 });
for (const subject of readdirSync(gaitData))
  renameSync(join(gaitData, subject), join(gaitData, subject + UNESCAPED_NAME));
await writeSyntheticActionDataset(actionData, { train: 6, validation: 0, test: 18 }, { size: 32, frames: 6 });
const [exercise] = readdirSync(join(actionData, "train"));
for (const split of ["train", "test"])
  renameSync(join(actionData, split, exercise), join(actionData, split, UNESCAPED_NAME));

const POSE_RECIPE = { ...TINY_POSE_RECIPE, data: poseData, steps: 4, validateEvery: 2 };
const pose = await trainTeacherAndStudent("pose", POSE_RECIPE, "hourglass-1x32");
const gait = await trainTeacherAndStudent(
  "gait",
  { data: gaitData, model: "gaitbase-w2", batch: 4, walksEach: 2, frames: 2, steps: 2, holdOut: 0 },
  "gaitbase-w4",
);
const action = await trainTeacherAndStudent(
  "action",
  { data: actionData, model: "i3d-w4", size: 24, frames: 16, stride: 1, batch: 2, steps: 2, holdOut: 0 },
  "i3d-w8",
);
const comparison = await compare("pose", {
  ...POSE_RECIPE,
  teacher: pose.teacher.model,
  sweep: { alpha: [0.5, 0.9] },
  seeds: 1,
  out: createTempDirectory(),
});

describe("findings.json", () => {
  test("has the test metrics of the student and the teacher", () => {
    for (const [{ student, teacher }, metric] of [
      [pose, "pck"],
      [gait, "rank1"],
    ]) {
      const scores = readReportData(student).standings.map(({ score }) => score);
      expect(scores).toEqual([student.metrics[metric], teacher.metrics[metric]]);
    }
    const [{ points }] = findFigure(gait.student, "CMC").series;
    expect([points[0].y, points[4].y]).toEqual([gait.student.metrics.rank1, gait.student.metrics.rank5]);
  });

  test("evaluates the teacher on a subset if the test split is large relative to the run", () => {
    expect([action.teacher, action.student].map((run) => readReportData(run).basis)).toEqual([
      "all 18 test clips",
      "16 of the 18 test clips",
    ]);
  });

  test("has teacher agreement and heatmaps for a run without labels", async () => {
    const settings = {
      ...TINY_POSE_RECIPE,
      steps: 0,
      teacher: pose.teacher.model,
      unlabelled: poseData,
      detector: "none",
    };
    const run = await distill("pose", { ...settings, out: createTempDirectory() });
    expect(readReportData(run).standings.map(({ score }) => score)).toEqual([run.metrics.agreement, 100]);
    expect(findFigure(run, "Heatmaps").rows.map(({ name }) => name)).toEqual(["student", "teacher"]);
  });

  test("has a confusion matrix of all clips, and LGKD frame weights that sum to 1", () => {
    const { counts } = findFigure(action.student, "Confusion");
    expect(sum(counts.flat())).toBe(18);
    expect((100 * sum(counts.map((row, index) => row[index]))) / 18).toBe(action.student.metrics.top1);
    const { rows } = findFigure(action.student, "LGKD");
    expect(rows.map(({ pictures: images }) => [images.length, sum(images.map(({ share }) => share))])).toEqual(
      Array(4).fill([2, expect.closeTo(1, 5)]),
    );
  });
});

describe("report.html", () => {
  test("is written during training, and a write failure does not stop the run", async () => {
    const out = createTempDirectory();
    const notes = [];
    const pages = [];
    mkdirSync(join(out, "findings.json.partial"));
    const onEvent = (event) => {
      if (event.type === "note") notes.push(event.text);
      if (event.type !== "validation" || event.step !== 4) return;
      pages.push(readReportHtml({ out }));
    };
    const run = await train("pose", { ...POSE_RECIPE, steps: 12, out, onEvent });
    expect(pages).toEqual([expect.stringMatching(/Not finished: step \d+ of 12[\s\S]*Loss: labels/)]);
    expect(notes.filter((text) => text.includes("does not affect the run"))).toEqual([
      expect.stringContaining("findings.json"),
    ]);
    expect(readReportHtml(run)).toContain("Finished");

    const unwritableOut = createTempDirectory();
    mkdirSync(join(unwritableOut, "report.html.partial"));
    const { model } = await train("pose", {
      ...POSE_RECIPE,
      out: unwritableOut,
      onEvent: ({ text }) => text && notes.push(text),
    });
    expect(notes.filter((text) => text.startsWith("The report was not written"))).toHaveLength(1);
    expect(existsSync(model)).toBe(true);
  });

  test("is regenerated from the run directory alone, even with a truncated log", async () => {
    for (const { out } of [pose.student, comparison]) {
      const originalHtml = readReportHtml({ out });
      rmSync(join(out, "report.html"));
      expect(runCliJson(["report", out], { env: { LISSOM_CACHE: createTempDirectory() } })).toEqual({
        report: join(out, "report.html"),
      });
      expect(readReportHtml({ out })).toBe(originalHtml);
    }
    const out = createTempDirectory();
    cpSync(pose.student.out, out, { recursive: true });
    rmSync(join(out, "findings.json"));
    writeFileSync(join(out, "log.jsonl"), `${readFileSync(join(out, "log.jsonl"), "utf8").slice(0, -30)}\0\0`);
    await report(out);
    expect(readReportHtml({ out })).toContain("Not finished: step 4 of 4");
    expect(readReportHtml({ out })).not.toContain("<img");
  });

  test("requires a run directory, and does not overwrite a user's file", async () => {
    const out = createTempDirectory();
    expect(runCli(["report", out])).toMatchObject({
      status: 2,
      stderr: expect.stringContaining("no run or comparison"),
    });
    cpSync(join(pose.student.out, "recipe.yaml"), join(out, "recipe.yaml"));
    writeFileSync(join(out, "report.html"), "user content");
    await expect(report(out)).rejects.toThrow("not generated by lissom");
    expect(readReportHtml({ out })).toBe("user content");
  });

  test.skipIf(!CHROMIUM)("opens offline in Chromium, fits a 360 px viewport, and escapes names", async () => {
    const browser = await launchChromium();
    onTestFinished(() => browser.close());
    const { page, errors } = await openPage(browser, "about:blank");
    await page.context().setOffline(true);
    await page.setViewportSize({ width: 360, height: 700 });
    const requests = [];
    page.on("request", (request) => requests.push(request.url()));
    const expected = [
      [
        pose.student,
        ["PCK curves", "Worst predictions", "Heatmaps", "Labels and teacher", "Validation", "Loss: teacher"],
        UNESCAPED_NAME,
      ],
      [gait.student, ["CMC curves", "Embeddings: student", "Embeddings: teacher"], UNESCAPED_NAME],
      [action.student, ["Confusion matrix", "LGKD frame weights: teacher", "Loss: sample"], UNESCAPED_NAME],
      [comparison, ["PCK curves (first seed)", "Validation", "Loss: teacher"], "fpd alpha=0.9"],
    ];
    for (const [{ out }, titles, name] of expected) {
      const url = pathToFileURL(join(out, "report.html")).href;
      await page.goto(url);
      expect(requests.splice(0)).toEqual([url]);
      expect(await page.locator("h3").allTextContents()).toEqual(
        expect.arrayContaining(["Accuracy vs. latency", ...titles]),
      );
      expect(await page.locator(out === pose.student.out ? "h1" : ".legend, th").allInnerTexts()).toContainEqual(
        expect.stringContaining(name),
      );
      const pageChecks = await page.evaluate(() => ({
        isTooWide: document.documentElement.scrollWidth > innerWidth,
        brokenImageCount: [...document.images].filter((image) => image.naturalWidth === 0).length,
        scriptCount: document.querySelectorAll("script, [onerror]").length,
      }));
      expect(pageChecks).toEqual({ isTooWide: false, brokenImageCount: 0, scriptCount: 0 });
    }
    await page.getByRole("link").first().click();
    expect([await page.locator("h1").innerText(), errors]).toEqual(["control", []]);
  });
});
