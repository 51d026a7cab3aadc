import { existsSync } from "node:fs";
import { join } from "node:path";
import type { TaskName } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import type { Metrics } from "../core/metrics.js";
import { planArms } from "../experiments/plan.js";
import { writeImage } from "../media/images.js";
import { computeModelSize, type ModelSize } from "../models/model-size.js";
import { COMPARISON_FILES, type Comparison } from "../report/comparison.js";
import { renderContactSheet } from "../report/contact-sheet.js";
import { openModel } from "../tasks/model-loading.js";
import { resolveRecipe } from "../tasks/recipe-resolution.js";
import { getTaskSpec } from "../tasks/registry.js";
import { DEMO_ROLES } from "../tasks/spec.js";
import { selectHardware } from "../torch/device.js";
import { createRunDirectory, getRunFiles } from "../train/run-directory.js";
import { runCompareJob } from "./compare.js";
import { runTrainJob } from "./train.js";

interface DemoRequest {
  readonly task: TaskName;
  readonly out?: string;
  readonly steps?: number;
  readonly device: string;
}

export interface DemoResult {
  readonly out: string;
  /** Always true: the metrics are from synthetic data, and do not predict accuracy on real people. */
  readonly synthetic: true;
  /** The teacher, the control and the student. `saw` describes the training data of each. */
  readonly models: readonly (ModelSize & {
    role: string;
    saw: string;
    architecture: string;
    model: string;
    metrics: Metrics;
  })[];
  /** The name of the primary metric. */
  readonly metric: string;
  /** The percentage of the gap between the control and the teacher, in `metric`, that the student recovered. */
  readonly gapRecovered: number | null;
  /** The path of an image of each model's predictions. */
  readonly picture: string;
  readonly comparison: Comparison;
}

export async function runDemoJob(request: DemoRequest, notify: JobEventListener): Promise<DemoResult> {
  const { task, steps, device } = request;
  const script = await getTaskSpec(task).loadDemo(steps);
  const context = { hardware: selectHardware({ device, precision: "float32" }), notify };
  const out = request.out ?? (await createRunDirectory(`demo-${task}`));
  const dataDirectory = join(out, "figures");
  const teacherDirectory = join(out, "teacher");
  const imagePath = join(out, "results.png");
  const comparisonPaths = ["seed-0", ...Object.values(COMPARISON_FILES)].map((name) => join(out, name));
  const existingPath = [dataDirectory, teacherDirectory, imagePath, ...comparisonPaths].find((path) =>
    existsSync(path),
  );
  if (existingPath) throw new UserError(`${existingPath} already exists. Choose another --out.`);
  const sharedConfig = { ...script.sharedConfig, data: dataDirectory, device, ...(steps && { steps }) };
  const dataConfigs = script.getDataConfigs?.(dataDirectory);

  notify(createNoteEvent(`1/3 Generating a synthetic dataset in ${dataDirectory}.`));
  await script.writeDataset(dataDirectory);

  notify(createNoteEvent("2/3 Training a teacher."));
  const teacherConfig = { ...script.teacherConfig, ...sharedConfig, ...dataConfigs?.teacher };
  const teacherRecipe = await resolveRecipe(task, undefined, teacherConfig);
  const [teacherResult] = await runTrainJob({ recipe: teacherRecipe, students: [{ out: teacherDirectory }] }, notify);

  notify(
    createNoteEvent(
      "3/3 Training a small model twice on the same labels: a control without the teacher, and a student with it.",
    ),
  );
  const studentConfig = {
    ...script.studentConfig,
    ...sharedConfig,
    ...dataConfigs?.student,
    teacher: teacherResult.model,
  };
  const [controlArm, studentArm] = await planArms(task, undefined, studentConfig, [{ overrides: {} }]);
  const plan = { seeds: 1, arms: [controlArm, { ...studentArm, name: "student" }] };
  const comparison = await runCompareJob({ plan, out }, notify);
  const armResults = [...comparison.controls, ...comparison.students];

  const armModelPaths = armResults.map(({ runs }) => getRunFiles(join(out, runs[0].folder)).model);
  const models = await Promise.all([teacherResult.model, ...armModelPaths].map((path) => openModel(path)));
  const captionedModels = DEMO_ROLES.map((role, index) => ({
    ...models[index],
    label: `${role}: ${models[index].card.architecture}, from ${script.saw[role]}`,
  }));
  const rows = await script.visualizePredictions(captionedModels, dataDirectory, context);
  await writeImage(imagePath, await renderContactSheet(rows));

  const summaries = [teacherResult, ...armResults].map(({ metrics }, index) => {
    const role = DEMO_ROLES[index];
    const model = models[index];
    const { architecture } = model.card;
    return { role, saw: script.saw[role], architecture, model: model.path, metrics, ...computeModelSize(model) };
  });
  const { metric, students } = comparison;
  const [{ gapRecovered }] = students;
  return { out, synthetic: true, models: summaries, metric, gapRecovered, picture: imagePath, comparison };
}
