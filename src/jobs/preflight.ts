import { existsSync } from "node:fs";
import { join } from "node:path";
import type { TaskName } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { type Arm, type ComparisonPlan, getShortName, makeUniqueName } from "../experiments/plan.js";
import {
  checkGroupCount,
  type ModelProfile,
  type ModelScores,
  type TeacherRecord,
} from "../experiments/significance.js";
import { getArmDirectory, listSeeds } from "../experiments/storage.js";
import { computeTrainingMs, planRunLength, type RunCosts, repeatRunCosts } from "../experiments/time-limit.js";
import { PER_STUDENT_KEYS, TrainingContext, type TrainRequest } from "../experiments/training-context.js";
import { listWeights } from "../graph/graph.js";
import { isOnnxModel, type TeacherModel } from "../models/model-file.js";
import { getPrimaryMetric } from "../tasks/registry.js";
import { getProcessGroup, runOnRankZero } from "../torch/process-group.js";
import type { DataModule, DetailedEvaluation } from "../train/data-module.js";
import type { Recipe, ResolvedRecipe } from "../train/recipe.js";
import { getRunFiles } from "../train/run-directory.js";

/** A teacher without its profile, which is measured later together with those of the students. */
export interface EvaluatedTeacher extends Omit<TeacherRecord, "row"> {
  readonly row: Omit<TeacherRecord["row"], keyof ModelProfile>;
}

/** Groups the arms that can train together, because their recipes give the same batches and initial weights. */
export function groupArmsByBatch({ arms }: ComparisonPlan): Arm[][] {
  const isSharedEntry = ([key, value]: [string, unknown]): boolean =>
    value !== undefined && !PER_STUDENT_KEYS.some((perStudentKey) => perStudentKey === key);
  const groups = Map.groupBy(arms, ({ recipe }) => JSON.stringify(Object.entries(recipe).filter(isSharedEntry).sort()));
  return [...groups.values()];
}

/** Creates the request that trains one group of `groupArmsByBatch`, with one output directory for each arm. */
export function createTrainRequest(
  arms: readonly Arm[],
  seed: number,
  directories: readonly string[] = [],
): TrainRequest {
  const teacher = [...new Set(arms.flatMap(({ recipe }) => recipe.teacher))];
  const pickPerStudentValues = (recipe: Recipe): Partial<Recipe> =>
    Object.fromEntries(PER_STUDENT_KEYS.map((key) => [key, recipe[key]]));
  const students = arms.map(({ recipe }, index) => ({
    out: directories[index],
    overrides: pickPerStudentValues(recipe),
  }));
  return { recipe: { ...arms[arms.length - 1].recipe, teacher, seed }, students };
}

/**
 * Gives a control as many training samples as its students, whose steps also have unlabelled samples, by increasing its
 * step count. It keeps their number of validations.
 */
export function applyEqualCompute(arm: Arm): Arm {
  const { unlabelled, unlabelledBatch, ...recipe } = arm.recipe as ResolvedRecipe;
  if (arm.control || !unlabelledBatch) return arm;
  const scaleStepCount = (stepCount: number): number =>
    Math.ceil((stepCount * (recipe.batch + unlabelledBatch)) / recipe.batch);
  const validateEvery = recipe.validateEvery && scaleStepCount(recipe.validateEvery);
  return { ...arm, recipe: { ...recipe, steps: scaleStepCount(recipe.steps), validateEvery } };
}

export function toModelScores(task: TaskName, evaluation: DetailedEvaluation): ModelScores {
  const { metrics } = evaluation;
  return { score: metrics[getPrimaryMetric(task, metrics)], sampleScores: evaluation.getSampleScores() };
}

/** Whether the running means of all batch norms of `model` are still zero. It is false for an ONNX model. */
function isUntrained(model: TeacherModel): boolean {
  if (isOnnxModel(model)) return false;
  const runningMeans = listWeights(model.graph)
    .filter(({ key }) => key.endsWith(".running_mean"))
    .map(({ key }) => model.weights[key].data as Float32Array);
  return runningMeans.length > 0 && runningMeans.every((values) => values.every((value) => value === 0));
}

/**
 * Evaluates `teacher` on the test split. The data module has already validated that split, so a `UserError` means that
 * the teacher lacks its joints or classes, and the result is then undefined.
 */
async function tryEvaluateTeacher(
  dataModule: DataModule,
  teacher: TeacherModel,
): Promise<DetailedEvaluation | undefined> {
  try {
    return await dataModule.test(teacher);
  } catch (error) {
    if (error instanceof UserError) return undefined;
    throw error;
  }
}

const MS_PER_UNIT = { days: 86_400_000, hours: 3_600_000, minutes: 60_000, seconds: 1000 };

/** Formats `durationMs` in the largest unit of which it is at least 2. */
function formatApproximateDuration(durationMs: number): string {
  const [unit, unitMs] = Object.entries(MS_PER_UNIT).find(([, ms]) => durationMs >= 2 * ms) ?? [];
  return unitMs ? `about ${Math.round(durationMs / unitMs)} ${unit}` : "under 2 seconds";
}

function countUnfinishedSeeds(plan: ComparisonPlan, arm: Arm, resumeDirectory?: string): number {
  const isFinished = (seed: number): boolean =>
    resumeDirectory !== undefined &&
    existsSync(getRunFiles(join(resumeDirectory, getArmDirectory(plan, arm, seed))).model);
  return listSeeds(plan).filter((seed) => !isFinished(seed)).length;
}

function createTeacherName({ arms }: ComparisonPlan, path: string, otherTeachers: readonly EvaluatedTeacher[]): string {
  const teacherCount = new Set(arms.flatMap(({ recipe }) => recipe.teacher)).size;
  const usedNames = [...arms, ...otherTeachers.map(({ row }) => row)].map(({ name }) => name);
  return makeUniqueName(teacherCount > 1 ? `teacher ${getShortName(path)}` : "teacher", usedNames);
}

interface TeacherEvaluation {
  readonly path: string;
  readonly evaluation?: DetailedEvaluation;
  readonly isUntrained: boolean;
}

/** Evaluates the teachers of `context` that are not in `evaluations` yet, and appends them to it. */
async function appendTeacherEvaluations(evaluations: TeacherEvaluation[], context: TrainingContext): Promise<void> {
  for (const teacher of context.teachers) {
    if (evaluations.some(({ path }) => path === teacher.path)) continue;
    const evaluation = await tryEvaluateTeacher(context.dataModule, teacher);
    evaluations.push({ path: teacher.path, evaluation, isUntrained: isUntrained(teacher) });
  }
}

/** Returns the joints that every teacher was scored on, unless those are all of the data's, or there is none. */
function findSharedJoints(evaluations: readonly TeacherEvaluation[]): readonly string[] | undefined {
  const [firstJoints, ...otherJoints] = evaluations.flatMap(({ evaluation }) =>
    evaluation?.joints ? [evaluation.joints] : [],
  );
  const joints = firstJoints?.filter((joint) => otherJoints.every((names) => names.includes(joint)));
  return joints?.length ? joints : undefined;
}

/** Scores `evaluation` again on `joints`, so that it is comparable with a teacher that has only those. */
export function restrictToJoints<Result extends DetailedEvaluation>(
  evaluation: Result,
  joints?: readonly string[],
): Result {
  return { ...evaluation, ...(joints && evaluation.selectJoints?.(joints)) };
}

/** Scores the teachers on `joints`. If they share none, a teacher that lacks any of the data's joints has no score. */
function createTeacherRecords(
  plan: ComparisonPlan,
  evaluations: readonly TeacherEvaluation[],
  joints?: readonly string[],
): EvaluatedTeacher[] {
  const teachers: EvaluatedTeacher[] = [];
  for (const { path, evaluation, isUntrained } of evaluations) {
    const isComparable = evaluation && (joints || !evaluation.joints);
    const comparable = isComparable ? restrictToJoints(evaluation, joints) : undefined;
    const row = {
      name: createTeacherName(plan, path, teachers),
      model: path,
      metrics: comparable?.metrics ?? {},
      published: plan.table?.teacher,
      leaks: evaluation?.leaks,
    };
    teachers.push({ row, scores: comparable && toModelScores(plan.arms[0].recipe.task, comparable), isUntrained });
  }
  return teachers;
}

interface PreflightOptions {
  readonly resumeDirectory?: string;
  readonly equalCompute?: boolean;
}

/**
 * Opens the data and models of every arm before any is trained. It resolves the defaults of each recipe, so that all
 * seeds use the same values, logs the estimated training time of the unfinished runs, and evaluates the teachers
 * on the `joints` that they share.
 * With `minutes`, all arms get the one step count at which every seed of every arm ends within that time.
 */
export async function preflightComparison(
  plan: ComparisonPlan,
  { resumeDirectory, equalCompute }: PreflightOptions,
  notify: JobEventListener,
): Promise<{ plan: ComparisonPlan; teachers: EvaluatedTeacher[]; joints?: readonly string[] }> {
  const { minutes } = plan.arms[0].recipe;
  const armGroups = groupArmsByBatch(plan);
  const resolvedArms = new Map<Arm, Arm>();
  const teacherEvaluations: TeacherEvaluation[] = [];
  const timeLimitedGroups: { arms: Arm[]; context: TrainingContext; runs: RunCosts[] }[] = [];
  let estimatedMs = 0;
  function resolveArms(arms: readonly Arm[], { recipes }: TrainingContext): void {
    for (const [index, arm] of arms.entries()) resolvedArms.set(arm, { ...arm, recipe: recipes[index] });
  }

  for (const arms of armGroups) {
    const request = createTrainRequest(arms, arms[0].recipe.seed);
    const startMs = performance.now();
    await using context = await TrainingContext.open({ ...request, resume: resumeDirectory !== undefined }, notify);
    const [setupMs] = getProcessGroup().allGatherObject(performance.now() - startMs);
    // A control of equal compute trains separately, for at most as long as the students that it was grouped with.
    const runsPerSeed = equalCompute && arms.some(({ control, recipe }) => !control && recipe.unlabelled) ? 2 : 1;
    const runCount =
      runsPerSeed * (await runOnRankZero(async () => countUnfinishedSeeds(plan, arms[0], resumeDirectory)));
    if (minutes) {
      const costs = await context.measureCosts((minutes * 60_000) / (armGroups.length * runCount));
      timeLimitedGroups.push({ arms, context, runs: repeatRunCosts({ ...costs, setupMs }, runCount) });
    } else {
      resolveArms(arms, context);
      const runs = runCount > 0 ? repeatRunCosts(await context.measureStepCosts(), runCount) : [];
      estimatedMs += computeTrainingMs(runs, context.recipes[0].steps);
    }
    await appendTeacherEvaluations(teacherEvaluations, context);
  }
  const joints = findSharedJoints(teacherEvaluations);
  const teachers = createTeacherRecords(plan, teacherEvaluations, joints);

  if (minutes) {
    const runs = timeLimitedGroups.flatMap((group) => group.runs);
    const length = planRunLength(runs, minutes, notify);
    estimatedMs = computeTrainingMs(runs, length.steps);
    for (const { arms, context } of timeLimitedGroups) {
      context.setRunLength(length);
      resolveArms(arms, context);
    }
  }
  const planSize = `${plan.arms.length} models with ${plan.seeds > 1 ? `${plan.seeds} seeds` : "one seed"}`;
  notify(createNoteEvent(`${planSize}: ${formatApproximateDuration(estimatedMs)} of training, excluding evaluation.`));
  // The final table has the same warning, but the user should see it before the training time is spent.
  const [warning] = teachers.flatMap(({ scores }) => (scores && checkGroupCount(scores)) ?? []);
  if (warning) notify(createNoteEvent(warning));
  const arms = plan.arms.map((arm) => resolvedArms.get(arm) as Arm);
  return { plan: { ...plan, arms: equalCompute ? arms.map(applyEqualCompute) : arms }, teachers, joints };
}
