import Papa from "papaparse";
import { describe, expect, test } from "vitest";
import { mean, range } from "../../src/core/math.js";
import { Random } from "../../src/core/random.js";
import { computePairedGain, testSignificance } from "../../src/experiments/significance.js";
import { formatComparisonCsv, formatComparisonTables } from "../../src/report/tables.js";
import { computeJackknifeScores } from "../../src/tasks/pose/evaluate.js";
import { computeAveragePrecision } from "../../src/tasks/pose/metrics/average-precision.js";

function createModelScores(scores, getGroup = String) {
  return {
    score: mean(scores),
    sampleScores: scores.map((score, index) => ({ group: getGroup(index), score, weight: 1 })),
  };
}

/** Creates the scores of a model that is correct on the first `correctCount` of 100 samples. */
const createAccuracyScores = (correctCount, getGroup) =>
  createModelScores(
    range(100).map((index) => (index < correctCount ? 100 : 0)),
    getGroup,
  );
const getIntervalWidth = ({ interval: [low, high] }) => high - low;

describe("computePairedGain", () => {
  test("gives the t interval of the paired differences for one seed", () => {
    const { gain, interval } = computePairedGain([createAccuracyScores(70)], [createAccuracyScores(50)]);
    // Student's t on 100 differences, 20 of them 100: 20 ± 1.984 × 4.02.
    expect(gain).toBe(20);
    expect(Math.abs(interval[0] - 12.02)).toBeLessThan(1);
    expect(Math.abs(interval[1] - 27.98)).toBeLessThan(1);
  });

  test("does not narrow the interval if each subject's samples are repeated", () => {
    const createSubjectScores = (correctCount) =>
      createModelScores(range(10).map((index) => (index < correctCount ? 100 : 0)));
    const createClipScores = (correctCount) =>
      createAccuracyScores(10 * correctCount, (index) => `${Math.floor(index / 10)}`);
    expect(getIntervalWidth(computePairedGain([createClipScores(7)], [createClipScores(5)]))).toBeCloseTo(
      getIntervalWidth(computePairedGain([createSubjectScores(7)], [createSubjectScores(5)])),
      9,
    );
  });

  test.each([
    ["the test data", 1, 0],
    ["two seeds", 2, 20],
    ["three seeds", 3, 20],
  ])("rarely excludes 0 if the only differences are noise in %s", (_, seedCount, seedStd) => {
    const random = new Random("no effect", seedCount);
    const sampleRun = () => {
      const seedEffect = seedStd * random.normal();
      return createModelScores(range(8).map(() => seedEffect + 10 * random.normal()));
    };
    const intervals = range(200).map(
      () => computePairedGain(range(seedCount).map(sampleRun), range(seedCount).map(sampleRun)).interval,
    );
    // 10 false positives are expected, and 18 or more have a probability of about 1%.
    expect(intervals.filter(([low, high]) => low > 0 || high < 0).length).toBeLessThan(18);
  });
});

describe("computeJackknifeScores", () => {
  test("returns the samples themselves if the metric is their mean", () => {
    const values = [3, 1, 4, 15, 9];
    const sampleScores = computeJackknifeScores(values, (isKept) => mean(values.filter(isKept)));
    for (const [index, { score }] of sampleScores.entries()) expect(score).toBeCloseTo(values[index], 9);
    expect(sampleScores.length).toBe(5);
  });

  test("estimates the variance of AP between test sets", () => {
    const random = new Random("images");
    const sampleImage = () => {
      const error = 25 * random.uniform();
      const detection = { pose: [{ x: error, y: 0 }], area: 1e4, score: random.normal() - error / 10 };
      return { instances: [{ joints: [{ x: 0, y: 0 }], area: 1e4, crowd: false }], detections: [detection] };
    };
    const computeAp = (images) => computeAveragePrecision(images, [0.1]).ap;
    const computeVariance = (values) => mean(values.map((value) => (value - mean(values)) ** 2));
    const testSets = range(100).map(() => range(40).map(sampleImage));
    const estimates = testSets.slice(0, 8).map((images) => {
      const sampleScores = computeJackknifeScores(images, (isKept) => computeAp(images.filter(isKept)));
      return computeVariance(sampleScores.map(({ score }) => score)) / (sampleScores.length - 1);
    });
    const ratio = Math.sqrt(mean(estimates) / computeVariance(testSets.map(computeAp)));
    expect(Math.abs(ratio - 1)).toBeLessThan(0.25);
  });
});

const profile = { architecture: "net", parameters: 1000, gmacs: 1, latencyMs: 2 };

function compareScores(teacher, control, student, { isUntrained = false, name = "kd", recipe = {} } = {}) {
  const toRun = (scores, seed) => ({ seed, folder: "", metrics: { top1: scores.score }, ...scores });
  const row = { name: "teacher", model: "t", ...profile, metrics: teacher ? { top1: teacher.score } : {} };
  return testSignificance(
    [{ row: { ...row, leaks: teacher?.leaks }, scores: teacher, isUntrained }],
    [
      {
        arm: { name: "control", recipe: { teacher: [], steps: 1, batch: 4 } },
        profile,
        runs: [control].flat().map(toRun),
      },
      {
        arm: { name, recipe: { teacher: ["t"], steps: 1, batch: 4, ...recipe }, control: "control" },
        profile,
        runs: [student].flat().map(toRun),
      },
    ],
  );
}

describe("testSignificance", () => {
  test.each([
    [70, "better", 50],
    [52, "not distinguishable", 5],
    [30, "worse", -50],
  ])("reports a student of %d, with a control of 50 and a teacher of 90, as %s", (score, verdict, gapRecovered) => {
    expect(
      compareScores(createAccuracyScores(90), createAccuracyScores(50), createAccuracyScores(score)).students[0],
    ).toMatchObject({ verdict, gapRecovered });
  });

  test("reports no difference if the seeds disagree", () => {
    const [control, student] = [
      [50, 50, 50],
      [80, 75, 45],
    ].map((scores) => scores.map((score) => createAccuracyScores(score)));
    const [row] = compareScores(createAccuracyScores(90), control, student).students;
    expect(row.verdict).toBe("not distinguishable");
    expect(row.spread).toBeCloseTo(18.93, 2);
  });

  test.each([
    [createAccuracyScores(10), false, /^teacher is not significantly better than control/],
    [createAccuracyScores(52), false, /^teacher is not significantly better than control/],
    [createAccuracyScores(90), true, /^teacher was never trained/],
    [undefined, true, /^teacher was never trained/],
  ])(
    "never reports the student of a weak or untrained teacher as better (%#)",
    (teacher, isUntrained, expectedWarning) => {
      const { students, cautions } = compareScores(teacher, createAccuracyScores(50), createAccuracyScores(70), {
        isUntrained,
      });
      expect(students[0]).toMatchObject({ gain: 20, verdict: "not distinguishable", gapRecovered: null });
      expect(cautions[0]).toMatch(expectedWarning);
    },
  );

  test.each(["teacher", "control", "student"])("withholds the verdict if the %s has a known leak", (role) => {
    const scores = { teacher: 90, control: 50, student: 70 };
    const [teacher, control, student] = Object.entries(scores).map(([name, correctCount]) => ({
      ...createAccuracyScores(correctCount),
      ...(name === role && { leaks: ["3 test clips were trained on."] }),
    }));
    const result = compareScores(teacher, control, student);
    expect(result.students[0]).toMatchObject({ gain: 20, verdict: "withheld", gapRecovered: null });
    expect(result.cautions[0]).toMatch(/^Known leak: .*3 test clips were trained on/);
    expect(formatComparisonTables({ ...createComparison("kd"), ...result })).toContain("withheld (known leak)");
  });

  test.each([
    [70, "better"],
    [54, "withheld"],
  ])("with a minor leak, a score of %i against 50 is %s", (correctCount, verdict) => {
    const student = { ...createAccuracyScores(correctCount), minorLeaks: ["1 duplicate."], minorLeakFraction: 0.009 };
    const { students, cautions } = compareScores(createAccuracyScores(90), createAccuracyScores(50), student);
    expect([students[0].verdict, cautions[0]]).toEqual([verdict, "Minor leak: 1 duplicate."]);
  });

  test("states beside the verdict how many times as many samples the student has as its control", () => {
    const scores = [90, 50, 70].map((correctCount) => createAccuracyScores(correctCount));
    const result = compareScores(...scores, { recipe: { unlabelledBatch: 8 } });
    expect(formatComparisonTables({ ...createComparison("kd"), ...result })).toMatch(
      /better \(with 3× the control's samples\).*step has 12 samples and its control's has 4.*--equal-compute/s,
    );
  });

  test.each([
    [[80, 60], "low"],
    [[], undefined],
  ])("selects a student by the validation scores %j, and never by the test scores", (validationScores, selected) => {
    const createArm = (name, correctCount, control, validationScore) => ({
      arm: { name, control, recipe: { teacher: [], steps: 1, batch: 4 } },
      profile,
      runs: [{ metrics: { top1: correctCount }, validationScore, ...createAccuracyScores(correctCount) }],
    });
    const result = testSignificance(
      [],
      [
        createArm("control", 50),
        createArm("high", 70, "control", validationScores[1]),
        createArm("low", 60, "control", validationScores[0]),
      ],
    );
    expect(result.selected).toBe(selected);
    expect(result.cautions.some((text) => text.includes("no student is selected"))).toBe(!selected);
  });

  test("gives no confidence interval for fewer than three groups", () => {
    const [teacher, control, student] = [90, 50, 70].map((correctCount) =>
      createAccuracyScores(correctCount, (index) => `${index % 2}`),
    );
    const { students, cautions } = compareScores(teacher, control, student);
    expect(students[0]).toMatchObject({ interval: null, verdict: "not distinguishable" });
    expect(cautions).toEqual([expect.stringMatching(/needs 3 or more subjects.*larger holdOut/)]);
  });
});

const createComparison = (name) => ({
  ...{ metric: "top1", split: "test", samples: 100, seeds: [0], device: "cpu" },
  ...compareScores(createAccuracyScores(90), createAccuracyScores(50), createAccuracyScores(30), { name }),
});

test.each(['=HYPERLINK("x")', "+1", "-1", "@a", " =1", "=1\n2"])(
  "formatComparisonCsv escapes the formula-like name %j",
  (name) => {
    const { data } = Papa.parse(formatComparisonCsv(createComparison(name)), { header: true, skipEmptyLines: true });
    expect(data[2]).toMatchObject({ name: `'${name}`, gain: "-20", verdict: "worse" });
  },
);

test("formatComparisonTables reports a worse student, and warns about a single seed", () => {
  expect(formatComparisonTables(createComparison("kd"))).toMatch(
    /\nkd +30.00 +-20.00 +-\S+ to -\S+ +-50 +worse\n.*With one seed/s,
  );
});

test("formatComparisonTables describes a dataset with no splits as eval does", () => {
  expect(formatComparisonTables({ ...createComparison("kd"), split: "all" })).toMatch(
    /^In percent, on all the data \(100 /,
  );
});
