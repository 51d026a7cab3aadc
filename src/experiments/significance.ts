import { maxBy } from "es-toolkit";
import { mapValues } from "../core/collections.js";
import { mean, sum } from "../core/math.js";
import type { SampleScore } from "../core/metrics.js";
import { Random } from "../core/random.js";
import type { LeakSummary } from "../data/known-leaks.js";
import type { ModelSize } from "../models/model-size.js";
import {
  type ComparedControl,
  type ComparedModel,
  type ComparedRun,
  type ComparedStudent,
  type ComparedTeacher,
  type Comparison,
  computeSampleRatio,
  type Gain,
  type Verdict,
} from "../report/comparison.js";
import { formatLeakCautions, formatUnusableCaution } from "../report/tables.js";
import { getTotalBatchSize, type ResolvedRecipe } from "../train/recipe.js";
import type { Arm } from "./plan.js";

const BOOTSTRAP_RESAMPLE_COUNT = 4000;
/** With only two groups, equal gains by chance would give a confidence interval of zero width. */
export const MIN_GROUP_COUNT = 3;

/** One model's primary metric on the test split, and the per-sample scores whose weighted mean it is. */
export interface ModelScores {
  readonly score: number;
  readonly sampleScores: readonly SampleScore[];
}

/** One resampling unit of the bootstrap: a seed, or a group of test samples. */
type WeightedScore = Pick<SampleScore, "score" | "weight">;

function computeWeightedMean(units: readonly WeightedScore[]): number {
  return sum(units.map(({ score, weight }) => score * weight)) / sum(units.map(({ weight }) => weight));
}

/**
 * Resamples `units` with replacement, and returns the deviation of their mean from `center`. The deviation is scaled
 * as in Student's t distribution, since a small sample underestimates its variance.
 */
function sampleBootstrapDeviation(units: readonly WeightedScore[], center: number, random: Random): number {
  if (units.length < 2) return 0;
  // This runs thousands of times for each interval, so it allocates no arrays.
  let [chiSquare, weightedSum, totalWeight] = [0, 0, 0];
  for (let index = 1; index < units.length; index++) chiSquare += random.normal() ** 2;
  for (let index = 0; index < units.length; index++) {
    const { score, weight } = units[random.integer(units.length)];
    weightedSum += score * weight;
    totalWeight += weight;
  }
  return (weightedSum / totalWeight - center) * Math.sqrt(units.length / chiSquare);
}

function groupSampleScores(runs: readonly ModelScores[]): Map<string, SampleScore[]> {
  const sampleScores = runs.flatMap((run) => run.sampleScores);
  return Map.groupBy(sampleScores, ({ group }) => group);
}

/** Returns the gain on each group of test samples, averaged over the seeds. */
function computeGroupGains(modelRuns: readonly ModelScores[], controlRuns: readonly ModelScores[]): WeightedScore[] {
  const controlGroups = groupSampleScores(controlRuns);
  return [...groupSampleScores(modelRuns)].map(([group, modelScores]) => ({
    score: computeWeightedMean(modelScores) - computeWeightedMean(controlGroups.get(group) as SampleScore[]),
    weight: sum(modelScores.map(({ weight }) => weight)),
  }));
}

/**
 * Returns the mean gain of `modelRuns` over `controlRuns`, which are paired by seed. Its 95% confidence interval is from
 * a paired bootstrap over both the seeds and the groups of test samples.
 */
export function computePairedGain(modelRuns: readonly ModelScores[], controlRuns: readonly ModelScores[]): Gain {
  const seedGains = modelRuns.map(({ score }, index) => ({ score: score - controlRuns[index].score, weight: 1 }));
  const groupGains = computeGroupGains(modelRuns, controlRuns);
  const gain = mean(seedGains.map(({ score }) => score));
  if (groupGains.length < MIN_GROUP_COUNT) return { gain, interval: null };
  const meanGroupGain = computeWeightedMean(groupGains);
  const random = new Random("bootstrap");
  const resampledGains = new Float64Array(BOOTSTRAP_RESAMPLE_COUNT).map(() => {
    const seedDeviation = sampleBootstrapDeviation(seedGains, gain, random);
    const groupDeviation = sampleBootstrapDeviation(groupGains, meanGroupGain, random);
    return gain + seedDeviation + groupDeviation;
  });
  resampledGains.sort();
  const tailCount = 0.025 * BOOTSTRAP_RESAMPLE_COUNT;
  return { gain, interval: [resampledGains[tailCount], resampledGains[BOOTSTRAP_RESAMPLE_COUNT - 1 - tailCount]] };
}

/** Returns the percentage of the teacher's gain over the control that the student has, or null if there is no gain. */
export function computeGapRecovered(studentScore: number, controlScore: number, teacherScore: number): number | null {
  return teacherScore > controlScore ? (100 * (studentScore - controlScore)) / (teacherScore - controlScore) : null;
}

export type ModelProfile = ModelSize & Pick<ComparedModel, "architecture" | "latencyMs">;

export interface TeacherRecord {
  readonly row: ComparedTeacher;
  /** Absent if the teacher lacks some of the dataset's joints or classes. */
  readonly scores?: ModelScores;
  readonly isUntrained: boolean;
}

export interface ArmRecord {
  readonly arm: Arm;
  readonly profile: ModelProfile;
  /** One run for each finished seed. */
  readonly runs: readonly (ComparedRun &
    ModelScores &
    LeakSummary &
    Pick<ComparedControl, "validationScore"> & { unusable?: string })[];
}

const SINGLE_SEED_WARNING =
  "With one seed, the confidence intervals cover the sampling of the test data but not the variance between seeds.";

const NO_SELECTION_WARNING =
  "The data has no validation split apart from the evaluated one, so no student is selected: the highest of several scores on one split is biased upward. To select, use data with a test split, and a validation split or a holdOut above 0.";

const computeMeanScore = ({ runs }: ArmRecord): number => mean(runs.map(({ score }) => score));

function summarizeArm(record: ArmRecord): ComparedControl {
  const { arm, profile, runs } = record;
  const meanScore = computeMeanScore(record);
  const sumOfSquares = sum(runs.map(({ score }) => (score - meanScore) ** 2));
  const recipe = arm.recipe as ResolvedRecipe;
  const leaks = [...new Set(runs.flatMap((run) => run.leaks ?? []))];
  const validationScores = runs.flatMap((run) => run.validationScore ?? []);
  return {
    name: arm.name,
    ...profile,
    ...(leaks.length > 0 && { leaks }),
    ...(validationScores.length > 0 && { validationScore: mean(validationScores) }),
    steps: recipe.steps,
    samplesPerStep: arm.control ? getTotalBatchSize(recipe) : recipe.batch,
    metrics: mapValues(runs[0].metrics, (_, metric) => mean(runs.map(({ metrics }) => metrics[metric]))),
    spread: runs.length > 1 ? Math.sqrt(sumOfSquares / (runs.length - 1)) : null,
    published: arm.published,
    runs: runs.map(({ seed, folder, metrics }) => ({ seed, folder, metrics })),
  };
}

function getVerdict({ interval }: Gain): Verdict {
  if (interval && interval[0] > 0) return "better";
  return interval && interval[1] < 0 ? "worse" : "not distinguishable";
}

/** Returns the reason, if there is one, why a gain over `control` cannot be attributed to this teacher. */
function checkTeacherStrength({ row, scores, isUntrained }: TeacherRecord, control: ArmRecord): string | undefined {
  if (isUntrained) return `${row.name} was never trained`;
  if (!scores) return undefined;
  const teacherGain = computePairedGain(Array(control.runs.length).fill(scores), control.runs);
  if (getVerdict(teacherGain) === "better") return undefined;
  return `${row.name} is not significantly better than ${control.arm.name}`;
}

/** Whether the verdict would change if the samples of minor leaks accounted for all the points that they can. */
function canMinorLeaksChangeVerdict(gain: Gain, arms: readonly ArmRecord[]): boolean {
  const { interval } = gain;
  const points = 100 * Math.max(...arms.flatMap(({ runs }) => runs.map((run) => run.minorLeakFraction ?? 0)));
  return [-points, points].some(
    (shift) =>
      interval && getVerdict({ ...gain, interval: [interval[0] + shift, interval[1] + shift] }) !== getVerdict(gain),
  );
}

function compareWithControl(
  student: ArmRecord,
  control: ArmRecord,
  teachers: readonly TeacherRecord[],
): { row: ComparedStudent; warning?: string } {
  const gain = computePairedGain(student.runs, control.runs);
  const weaknesses = teachers.map((teacher) => checkTeacherStrength(teacher, control));
  const strongTeachers = teachers.filter((_, index) => !weaknesses[index]);
  const bestTeacherScore = Math.max(...strongTeachers.flatMap(({ scores }) => scores?.score ?? []));
  const row = {
    ...summarizeArm(student),
    control: control.arm.name,
    ...gain,
    gapRecovered: computeGapRecovered(computeMeanScore(student), computeMeanScore(control), bestTeacherScore),
    verdict: getVerdict(gain),
  };
  // A teacher that trained on evaluated samples has an inflated score, and can pass their labels to its student.
  const hasLeak = [row, summarizeArm(control), ...teachers.map((teacher) => teacher.row)].some(
    ({ leaks }) => leaks?.length,
  );
  if (hasLeak || canMinorLeaksChangeVerdict(gain, [student, control]))
    return { row: { ...row, gapRecovered: null, verdict: "withheld" } };
  if (strongTeachers.length > 0 || !gain.interval) return { row };
  return {
    row: row.verdict === "better" ? { ...row, verdict: "not distinguishable" } : row,
    warning: `${weaknesses.join(" and ")}, so no student of it is reported as better. A gain from such a teacher cannot be distinguished from regularization.`,
  };
}

/** Returns a warning if `student` trained on more samples than its control, which is one of `controls`. */
function checkSampleRatio(student: ComparedStudent, controls: readonly ComparedControl[]): string | undefined {
  const control = controls.find(({ name }) => name === student.control) as ComparedControl;
  if (!(computeSampleRatio(student, control) > 1)) return undefined;
  return `With --unlabelled, a student's step has ${student.samplesPerStep} samples and its control's has ${control.samplesPerStep}, so part of the gain may come from the extra compute. Pass --equal-compute to train the control on as many samples.`;
}

const countGroups = ({ sampleScores }: ModelScores): number => new Set(sampleScores.map(({ group }) => group)).size;

/** Returns a warning if the test split has too few independent groups for a confidence interval. */
export function checkGroupCount(scores: ModelScores): string | undefined {
  const groupCount = countGroups(scores);
  if (groupCount >= MIN_GROUP_COUNT) return undefined;
  const hint = "Add test data, or --set a larger holdOut (for gait, testShare) both here and for the teacher";
  return `A confidence interval needs ${MIN_GROUP_COUNT} or more subjects, recordings or images in the test split, but it has ${groupCount}, so no student can be reported as better. ${hint}.`;
}

/**
 * Tests each student against its control. A student is "better" only if the whole confidence interval of its gain is
 * above 0, and at least one of its teachers is also significantly better than the control. A known leak withholds the
 * verdict, unless it is too small to change it. Of several students, one is selected on the validation split.
 */
export function testSignificance(
  teachers: readonly TeacherRecord[],
  arms: readonly ArmRecord[],
): Pick<Comparison, "groups" | "teachers" | "controls" | "students" | "selected" | "cautions"> {
  const studentResults = arms.flatMap((student) => {
    const control = arms.find(({ arm }) => arm.name === student.arm.control);
    const studentTeachers = teachers.filter(({ row }) => student.arm.recipe.teacher.includes(row.model));
    return control ? compareWithControl(student, control, studentTeachers) : [];
  });
  const teacherRows = teachers.map(({ row }) => row);
  const controls = arms.filter(({ arm }) => !arm.control).map(summarizeArm);
  const students = studentResults.map(({ row }) => row);
  const armLeaks = [...controls, ...students].flatMap(({ leaks = [] }) => leaks);
  const minorLeaks = arms.flatMap(({ runs }) => runs.flatMap((run) => run.minorLeaks ?? []));
  const teacherLeaks = teacherRows.flatMap(({ name, leaks = [] }) =>
    leaks.filter((leak) => !armLeaks.includes(leak)).map((leak) => `(${name}) ${leak}`),
  );
  const warnings = new Set([
    ...formatLeakCautions({ leaks: [...armLeaks, ...teacherLeaks], minorLeaks }),
    ...studentResults.flatMap(({ warning }) => warning ?? []),
    ...students.flatMap((student) => checkSampleRatio(student, controls) ?? []),
    ...arms.flatMap(({ arm, runs }) => formatUnusableCaution(runs.find(({ unusable }) => unusable) ?? {}, arm.name)),
  ]);
  for (const { row, scores } of teachers) {
    if (scores) continue;
    warnings.add(
      `${row.name} lacks some of the dataset's joints or classes, so it has no score and was not compared with the control.`,
    );
  }
  const { runs } = arms[0];
  const intervalWarning = checkGroupCount(runs[0]) ?? (runs.length === 1 ? SINGLE_SEED_WARNING : undefined);
  if (intervalWarning) warnings.add(intervalWarning);
  const canSelect = students.length > 1 && students.every(({ validationScore }) => validationScore !== undefined);
  if (students.length > 1 && !canSelect) warnings.add(NO_SELECTION_WARNING);
  return {
    groups: countGroups(runs[0]),
    teachers: teacherRows,
    controls,
    students,
    ...(canSelect && { selected: maxBy(students, ({ validationScore }) => validationScore as number)?.name }),
    cautions: [...warnings],
  };
}
