import { describe, expect, test } from "vitest";
import { mapValues } from "../../../src/core/collections.js";
import { mean, range, sum } from "../../../src/core/math.js";
import { createActionCard } from "../../../src/tasks/action/defaults.js";
import { computeLgkdTemporalWeights, resampleStepLogits } from "../../../src/tasks/action/losses.js";
import { buildActionModel } from "../../../src/tasks/action/models/registry.js";
import { ACTION_RECIPE_SPEC } from "../../../src/tasks/action/recipes.js";
import { ACTION_TASK } from "../../../src/tasks/action/task.js";
import { mergeConfig } from "../../../src/tasks/recipe-resolution.js";
import { gradients } from "../../../src/torch/autograd.js";
import { copyToDevice, full, tensor } from "../../../src/torch/functional.js";
import { devices, withTensorScope } from "../../support/engine.js";
import { computeMaxAbsError, createDeterministicArray } from "../../support/golden.js";

// The expected values are the LGKD paper's equations, computed with loops over JavaScript numbers.

// Features are [B, C, N, 2, 2]: B samples, C channels, N time steps and PIXEL_COUNT pixels.
const B = 4;
const C = 64;
const N = 3;
const PIXEL_COUNT = 4;
const LABELS = [0, 1, 0, 2];
/** The teacher's logits [B, 3], which are correct only for the first two samples, so class 2 has no prototype. */
const TEACHER_LOGITS = [3, 0, 0, 0, 2, 1, 0, 5, 0, 1, 0, 0];
const STUDENT_FEATURES = createDeterministicArray("student", [B, C, N, 2, 2]);
const TEACHER_FEATURES = createDeterministicArray("teacher", [B, C, N, 2, 2]);
const NEXT_TEACHER_FEATURES = createDeterministicArray("second batch", [B, C, N, 2, 2]);
const STEP_LOGITS = createDeterministicArray("steps", [B, 3, N], (u) => 3 * u);

const getStepFeatures = ({ data }, b, n) =>
  range(C).flatMap((c) => range(PIXEL_COUNT).map((p) => data[((b * C + c) * N + n) * PIXEL_COUNT + p]));
const getSampleFeatures = (features, b) => range(N).flatMap((n) => getStepFeatures(features, b, n));
const computeSquaredErrors = (a, b) => a.map((value, i) => (value - b[i]) ** 2);
const softmax = (scores) => scores.map((score) => Math.exp(score) / sum(scores.map(Math.exp)));
const getClassLogits = (b, c) => range(N).map((n) => STEP_LOGITS.data[(b * 3 + c) * N + n]);
const REFERENCE_WEIGHTS = {
  direct: (b) => softmax(getClassLogits(b, LABELS[b])),
  masked: (b) =>
    softmax(getClassLogits(b, LABELS[b]).map((g) => Math.max(g, 0))).map((w, n) =>
      getClassLogits(b, LABELS[b])[n] > 0 ? w : 0,
    ),
  sum: (b) => softmax(range(N).map((n) => getClassLogits(b, 0)[n] + getClassLogits(b, 1)[n] + getClassLogits(b, 2)[n])),
  uniform: () => range(N).map(() => 1 / N),
};
const computeSampleLoss = (b, mode, reduce = mean) =>
  sum(
    range(N).map(
      (n) =>
        REFERENCE_WEIGHTS[mode](b)[n] *
        reduce(computeSquaredErrors(getStepFeatures(STUDENT_FEATURES, b, n), getStepFeatures(TEACHER_FEATURES, b, n))),
    ),
  );

function createModel(name, classes = ["a", "b", "c"], size = 64, frames = 24) {
  const card = createActionCard(name, classes, { size: { width: size, height: size }, frames });
  return { card, graph: buildActionModel(name, classes.length, card.input) };
}

describe.each(devices)("LGKD on %s", (device) => {
  const toTensor = (array) => copyToDevice(array, device).to("float64");
  const createLabels = () => tensor(LABELS, undefined, { dtype: "int64", device });

  function createObjective(method, overrides = {}, teachers = [createModel("i3d-w4")]) {
    const recipe = ACTION_RECIPE_SPEC.schema.parse(
      mergeConfig({ ...ACTION_RECIPE_SPEC.presets.ucf101, teacher: "teacher.safetensors" }, overrides),
    );
    return ACTION_TASK.methods[method]({
      recipe,
      student: createModel("top-i3d-w4"),
      teachers,
      device,
      precision: "float64",
    });
  }

  function computeLosses(
    objective,
    epoch,
    teacherFeatures = toTensor(TEACHER_FEATURES),
    features = toTensor(STUDENT_FEATURES),
  ) {
    const logits = tensor(TEACHER_LOGITS, [B, 3], { dtype: "float64", device });
    const teacherOutputs = { features: teacherFeatures, logits, stepLogits: toTensor(STEP_LOGITS) };
    const teacher = Object.fromEntries(objective.outputs.teacher.map((name) => [name, teacherOutputs[name]]));
    const student = { features, logits: full([B, 3], 0, { dtype: "float64", device }) };
    return objective.terms({
      student,
      teachers: [teacher],
      batch: { labels: createLabels() },
      epoch: full([], epoch, { device }),
    });
  }
  const computeLossValues = (...args) => mapValues(computeLosses(...args), (loss) => loss.item());

  test.each(Object.keys(REFERENCE_WEIGHTS))(
    "the temporal weights and the sample-wise loss match the reference with loss.weights=%s",
    withTensorScope((mode) => {
      expect(
        computeMaxAbsError(
          computeLgkdTemporalWeights(toTensor(STEP_LOGITS), createLabels(), mode),
          range(B).flatMap(REFERENCE_WEIGHTS[mode]),
        ),
      ).toBeLessThan(1e-12);
      const losses = computeLossValues(createObjective("sample", { loss: { weights: mode } }), 0);
      expect(Object.keys(losses)).toEqual(["label", "sample"]);
      expect(losses.label).toBeCloseTo(Math.log(3), 10);
      expect(losses.sample).toBeCloseTo(4 * mean(range(B).map((b) => computeSampleLoss(b, mode))), 10);
    }),
  );

  test(
    "prototypes average the samples that the teacher classifies correctly, and are frozen after the warm-up",
    withTensorScope(() => {
      const objective = createObjective("lgkd");
      expect(computeLossValues(objective, 0).class).toBe(0);
      expect(computeLossValues(objective, 0.99, toTensor(NEXT_TEACHER_FEATURES)).class).toBe(0);
      const computePrototype = (b, second = getSampleFeatures(NEXT_TEACHER_FEATURES, b)) =>
        getSampleFeatures(TEACHER_FEATURES, b).map((value, i) => (value + second[i]) / 2);
      const expected =
        sum(
          [0, 1, 0].map((source, b) =>
            mean(computeSquaredErrors(getSampleFeatures(STUDENT_FEATURES, b), computePrototype(source))),
          ),
        ) / B;
      for (const epoch of [1, 7])
        expect(computeLossValues(objective, epoch, toTensor(STUDENT_FEATURES)).class).toBeCloseTo(2 * expected, 10);
      expect(objective.state["teacher0.counts"].numbers()).toEqual([2, 2, 0]);
    }),
  );

  test(
    "the losses match the reference with reduction=sum, pooled and teacherCorrect",
    withTensorScope(() => {
      const computeLossesAfterWarmup = (overrides) => {
        const objective = createObjective("lgkd", overrides);
        computeLosses(objective, 0);
        return computeLossValues(objective, 1);
      };
      const computeClassLosses = (getFeatures, reduce) =>
        [0, 1, 0].map((source, b) =>
          reduce(computeSquaredErrors(getFeatures(STUDENT_FEATURES, b), getFeatures(TEACHER_FEATURES, source))),
        );
      const summed = computeLossesAfterWarmup({ loss: { reduction: "sum" } });
      expect(summed.sample).toBeCloseTo(4 * mean(range(B).map((b) => computeSampleLoss(b, "direct", sum))), 8);
      expect(summed.class).toBeCloseTo(2 * sum(computeClassLosses(getSampleFeatures, sum)), 8);

      const getPooledFeatures = ({ data }, b) =>
        range(C).map((c) => mean([...data.subarray((b * C + c) * 12, (b * C + c + 1) * 12)]));
      expect(computeLossesAfterWarmup({ loss: { pooled: true } }).class).toBeCloseTo(
        (2 * sum(computeClassLosses(getPooledFeatures, mean))) / B,
        10,
      );

      const filtered = computeLossesAfterWarmup({ distill: { teacherCorrect: true } });
      expect(filtered.sample).toBeCloseTo(
        (4 * (computeSampleLoss(0, "direct") + computeSampleLoss(1, "direct"))) / B,
        10,
      );
      expect(filtered.class).toBeCloseTo((2 * sum(computeClassLosses(getSampleFeatures, mean).slice(0, 2))) / B, 10);
    }),
  );

  test(
    "a teacher with larger features is matched by pooling and a projection, and both losses have gradients",
    withTensorScope(() => {
      const objective = createObjective("lgkd", {}, [createModel("resnet18", undefined, 96)]);
      const features = toTensor(STUDENT_FEATURES).requireGradient_();
      const teacherFeatures = toTensor(createDeterministicArray("wide", [B, 512, 24, 3, 3]));
      const weight = objective.parameters["teacher0.weight"].requireGradient_();
      computeLosses(objective, 0, teacherFeatures, features);
      for (const name of ["sample", "class"]) {
        for (const gradient of gradients(computeLosses(objective, 1, teacherFeatures, features)[name], [
          features,
          weight,
        ])) {
          expect(gradient.abs().sum().item()).toBeGreaterThan(0);
        }
      }
    }),
  );

  test(
    "resampleStepLogits interpolates to more steps, and averages to fewer",
    withTensorScope(() => {
      const scores = tensor([0, 4, 8, 0], [1, 1, 4], { device });
      expect(resampleStepLogits(scores, 2).numbers()).toEqual([2, 4]);
      expect(resampleStepLogits(scores, 8).numbers()).toEqual([0, 1, 3, 5, 7, 6, 2, 0]);
    }),
  );

  test(
    "only the feature method accepts a teacher with other classes",
    withTensorScope(() => {
      const mismatchedTeachers = [createModel("i3d-w4", ["a", "x"])];
      expect(() => createObjective("lgkd", {}, mismatchedTeachers)).toThrow(
        "teacher.safetensors has no class b, c. Its classes are a, x.",
      );
      const { sample } = computeLossValues(createObjective("feature", {}, mismatchedTeachers), 0);
      expect(sample).toBeCloseTo(4 * mean(range(B).map((b) => computeSampleLoss(b, "uniform"))), 10);
      expect(() => createObjective("lgkd", { loss: { layer: "logits" } })).toThrow("must name a feature map");
    }),
  );
});
