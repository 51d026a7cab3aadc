import { describe, expect, test } from "vitest";
import { Network } from "../../../src/backend/network.js";
import { extractByKeyPrefix, mapValues } from "../../../src/core/collections.js";
import { range, sum } from "../../../src/core/math.js";
import { poolToCommonSize } from "../../../src/distill/losses/feature.js";
import { gradients, withoutGradients } from "../../../src/torch/autograd.js";
import { copyToDevice, full, tensor, total } from "../../../src/torch/functional.js";
import { BASELINES } from "../../../src/train/methods/registry.js";
import { withTensorScope } from "../../support/engine.js";
import { computeMaxAbsError, createDeterministicArray } from "../../support/golden.js";
import { createBaseline, createClassifier, createInt64Tensor, createShapeOnlyModel } from "./classifiers.js";
import * as reference from "./reference-losses.js";

const METHODS = Object.keys(BASELINES);
const LABELS = [0, 1, 2, 3];
const createFloat64Tensor = (values, shape) => tensor(values, shape, { dtype: "float64" });
const loadNetwork = ({ graph, weights }) => Network.load(graph, weights, { device: "cpu", precision: "float64" });
const readLosses = (losses) => mapValues(losses, (loss) => loss.item());
const studentModel = createClassifier("student");
const teacherModel = createClassifier("teacher", { width: 5 });
const secondTeacherModel = createClassifier("other");

/** Runs one batch through the models and the objective. `transformOutputs` modifies the outputs of each teacher. */
function runStep(
  method,
  {
    student = studentModel,
    teachers = [teacherModel],
    transformOutputs = (x) => x,
    distill,
    epoch,
    ...batchOptions
  } = {},
) {
  const { objective, computeLosses } = createBaseline(method, student, teachers, { distill });
  const { clips = copyToDevice(createDeterministicArray("clips", [4, 2, 2, 3, 3])).to("float64"), labels = LABELS } =
    batchOptions;
  const network = loadNetwork(objective.model ?? student);
  const lossInputs = {
    student: network.forward(clips, { training: true }),
    weights: network.weights,
    teachers: teachers.map((teacher) => withoutGradients(() => transformOutputs(loadNetwork(teacher).forward(clips)))),
    batch: { input: clips, labels: createInt64Tensor(labels), seeds: createInt64Tensor([5, 6, 7, 8]) },
    epoch,
  };
  const [studentValues, teacherValues] = [lossInputs.student, lossInputs.teachers[0]].map((outputs) =>
    mapValues(outputs, reference.toNestedArray),
  );
  return {
    objective,
    network,
    lossInputs,
    studentValues,
    teacherValues,
    recomputeLosses: (overrides) => computeLosses({ ...lossInputs, ...overrides }),
    losses: computeLosses(lossInputs),
  };
}

/** Returns a transform that makes a teacher classify exactly these `samples` correctly. */
const createCorrectnessOverride =
  (...samples) =>
  (outputs) => {
    const scores = LABELS.flatMap((label) =>
      LABELS.map((c) => (c === label ? (samples.includes(label) ? 3 : -3) : c / 4)),
    );
    return { ...outputs, logits: createFloat64Tensor(scores, [4, 4]) };
  };

describe.each(METHODS)("%s", (method) => {
  const selectDistillationLosses = ({ labels, twin, ...distillationLosses }) => distillationLosses;

  test(
    "gives the student a gradient from every loss",
    withTensorScope(() => {
      for (const name of Object.keys(runStep(method).losses).filter((key) => key !== "twin")) {
        const { losses, network } = runStep(method, { epoch: 0 });
        expect(gradients(losses[name], [network.weights["body.weight"]])[0].abs().max().item(), name).toBeGreaterThan(
          1e-9,
        );
      }
    }),
  );

  test.each([
    ["identical samples", () => full([4, 2, 2, 3, 3], 0.5, { dtype: "float64" })],
    [
      "huge outputs",
      () => copyToDevice(createDeterministicArray("clips", [4, 2, 2, 3, 3], (u) => 1e6 * u)).to("float64"),
    ],
  ])(
    "is finite for %s",
    withTensorScope((_, clips) => {
      const { losses, network, objective } = runStep(method, { clips: clips() });
      const loss = total(Object.values(losses));
      const parameterGradients = gradients(
        loss,
        Object.values({ ...network.parameters, ...objective.parameters }),
      ).filter(Boolean);
      expect([loss, ...parameterGradients].flatMap((values) => values.numbers()).every(Number.isFinite)).toBe(true);
    }),
  );

  test(
    "weights its losses as the recipe specifies",
    withTensorScope(() => {
      const { weight, labelWeight } = BASELINES[method].defaults;
      const defaultLosses = readLosses(runStep(method).losses);
      const distill = { weight: 3 * weight, ...(labelWeight && { labelWeight: 5 * labelWeight }) };
      const changed = readLosses(runStep(method, { distill }).losses);
      expect(changed).toEqual(
        mapValues(defaultLosses, (value, name) => expect.closeTo(value * ({ labels: 5, twin: 1 }[name] ?? 3), 9)),
      );
    }),
  );

  test(
    "masks the samples that the teacher misclassifies, with teacherCorrect",
    withTensorScope(() => {
      const runMaskedStep = (...correctSamples) =>
        runStep(method, {
          distill: { teacherCorrect: true },
          transformOutputs: createCorrectnessOverride(...correctSamples),
        });
      const unmaskedLosses = readLosses(
        runStep(method, { transformOutputs: createCorrectnessOverride(...LABELS) }).losses,
      );
      expect(readLosses(runMaskedStep(...LABELS).losses)).toEqual(unmaskedLosses);
      expect(readLosses(runMaskedStep().losses)).toEqual({
        ...unmaskedLosses,
        ...mapValues(selectDistillationLosses(unmaskedLosses), () => 0),
      });
      expect(runMaskedStep().objective.outputs.teacher).toContain("logits");
    }),
  );

  test(
    "depends on the outputs of every teacher",
    withTensorScope(() => {
      const { losses, recomputeLosses, lossInputs } = runStep(method, { teachers: [teacherModel, secondTeacherModel] });
      for (const index of [0, 1]) {
        const teachers = lossInputs.teachers.with(
          index,
          mapValues(lossInputs.teachers[index], (output) => output.flip(0)),
        );
        expect(readLosses(selectDistillationLosses(recomputeLosses({ teachers })))).not.toEqual(
          readLosses(selectDistillationLosses(losses)),
        );
      }
    }),
  );
});

test.each(["kd", "ctkd", "lskd", "dkd", "fn", "at", "rkd"])(
  "%s averages over teachers",
  withTensorScope((method) => {
    const [both, first, second] = [[teacherModel, secondTeacherModel], [teacherModel], [secondTeacherModel]].map(
      (teachers) => readLosses(runStep(method, { teachers }).losses),
    );
    expect(both).toEqual(mapValues(first, (value, name) => expect.closeTo((value + second[name]) / 2, 10)));
  }),
);

test(
  "a masked sample still counts in the denominator of the mean",
  withTensorScope(() => {
    const { losses, studentValues, teacherValues } = runStep("kd", {
      distill: { teacherCorrect: true },
      transformOutputs: createCorrectnessOverride(1),
    });
    expect(losses.teacher.item()).toBeCloseTo(
      (0.9 * reference.computeKdLoss([studentValues.logits[1]], [teacherValues.logits[1]], 4)) / 4,
      12,
    );
  }),
);

test("the published weights are the defaults", () => {
  const weights = mapValues(BASELINES, ({ defaults }) => [defaults.labelWeight, defaults.weight]);
  expect(weights).toMatchObject({ lskd: [0.1, 9], fn: [1, 9], at: [1, 1000], dkd: [1, 1], rkd: [1, 1] });
});

test(
  "kd is 0.1 of the cross-entropy and 0.9 of Hinton's loss, at any temperature",
  withTensorScope(() => {
    for (const temperature of [undefined, 1.5]) {
      const { losses, studentValues, teacherValues } = runStep("kd", { distill: temperature && { temperature } });
      expect(losses.labels.item()).toBeCloseTo(0.1 * reference.crossEntropy(studentValues.logits, LABELS), 12);
      expect(losses.teacher.item()).toBeCloseTo(
        0.9 * reference.computeKdLoss(studentValues.logits, teacherValues.logits, temperature ?? 4),
        12,
      );
    }
  }),
);

test.each([
  [0, 0.0244717],
  [4.9, 0.5],
  [9, 1],
  [50, 1],
])(
  "in epoch %s, ctkd reverses the temperature's gradient with a scale of %s",
  withTensorScope((epoch, expectedScale) => {
    const { losses, studentValues, teacherValues, objective } = runStep("ctkd", { epoch });
    const loss = (rawTemperature) =>
      0.9 *
      reference.computeKdLoss(studentValues.logits, teacherValues.logits, 1 + 20 / (1 + Math.exp(-rawTemperature)));
    expect(losses.teacher.item()).toBeCloseTo(loss(1), 12);
    const numericalGradient = (loss(1.001) - loss(0.999)) / 0.002;
    expect(gradients(losses.teacher, [objective.parameters.heat])[0].item() / numericalGradient).toBeCloseTo(
      -expectedScale,
      4,
    );
  }),
);

test.each(["kd", "dkd"])(
  "%s is finite for very large logits from bfloat16 models",
  withTensorScope((method) => {
    const [student, teacher] = ["student", "teacher"].map((name) => createClassifier(name, { classes: range(2) }));
    const [studentNetwork, teacherNetwork] = [student, teacher].map(({ graph, weights }) =>
      Network.load(graph, weights, { device: "cpu", precision: "bfloat16" }),
    );
    const clips = copyToDevice(createDeterministicArray("clips", [2, 2, 2, 3, 3], (u) => 1e7 * u)).to("float32");
    const outputs = studentNetwork.forward(clips, { training: true });
    expect(outputs.logits.abs().max().item()).toBeGreaterThan(65_504);
    const losses = createBaseline(method, student, [teacher], { precision: "float32" }).computeLosses({
      student: outputs,
      teachers: [withoutGradients(() => teacherNetwork.forward(clips))],
      batch: { labels: createInt64Tensor([0, 1]) },
    });
    const loss = total(Object.values(losses));
    const parameterGradients = gradients(loss, Object.values(studentNetwork.parameters));
    expect([loss, ...parameterGradients].flatMap((values) => values.numbers()).every(Number.isFinite)).toBe(true);
  }),
);

test(
  "dkd warms up over 20 epochs, and is finite with two classes and saturated logits",
  withTensorScope(() => {
    const [first, tenth, last, later] = [0.5, 9, 19, 70].map((epoch) =>
      runStep("dkd", { epoch }).losses.teacher.item(),
    );
    expect([20 * first, 2 * tenth, last]).toEqual(Array(3).fill(expect.closeTo(later, 12)));

    const logits = tensor([6e4, -6e4, -6e4, 6e4], [2, 2]).requireGradient_();
    const { computeLosses } = createBaseline(
      "dkd",
      createShapeOnlyModel({ logits }),
      [createShapeOnlyModel({ logits })],
      { precision: "float32" },
    );
    const { teacher } = computeLosses({
      student: { logits },
      teachers: [{ logits: logits.detach().neg() }],
      batch: { labels: createInt64Tensor([0, 0]) },
    });
    expect(
      [teacher, ...gradients(teacher, [logits])].flatMap((values) => values.numbers()).every(Number.isFinite),
    ).toBe(true);
  }),
);

test(
  "fitnets regresses through a convolution, a norm and a ReLU",
  withTensorScope(() => {
    const { losses, studentValues, teacherValues, objective } = runStep("fitnets");
    const { weight, bias } = extractByKeyPrefix("regressor0.conv.", objective.parameters);
    const hint = reference.relu(reference.batchNorm(reference.convolve(studentValues.features, weight, bias)));
    expect(losses.hint.item()).toBeCloseTo(
      100 * reference.mean(reference.computeSquaredErrors(hint, teacherValues.features)),
      9,
    );
  }),
);

describe("mgd", () => {
  /** Runs MGD. `mask`, [B][C], marks the student's channels that receive a gradient. */
  function runMgd(seeds) {
    const [features, target] = ["student", "teacher"].map((key) =>
      copyToDevice(createDeterministicArray(key, [seeds.length, 40, 2, 3, 3])).to("float64"),
    );
    const { computeLosses, objective } = createBaseline(
      "mgd",
      createShapeOnlyModel({ features }),
      [createShapeOnlyModel({ features })],
      {
        distill: { labelWeight: 0 },
      },
    );
    const { generation } = computeLosses({
      student: { features: features.requireGradient_() },
      teachers: [{ features: target }],
      batch: { seeds: createInt64Tensor(seeds) },
    });
    const mask = reference.toNestedArray(gradients(generation, [features])[0].abs().sum([2, 3, 4]).gt(0));
    return { mask, generation, objective, features, target };
  }

  test(
    "masks 15% of the channels, determined by each sample's seed alone",
    withTensorScope(() => {
      const { mask } = runMgd(range(100));
      expect(Math.abs(reference.mean(mask) - 0.85)).toBeLessThan(0.02);
      expect(runMgd([7, 3]).mask).toEqual([mask[7], mask[3]]);
      expect(mask[7]).not.toEqual(mask[3]);
    }),
  );

  test(
    "sums the squared errors of the generated features, per frame",
    withTensorScope(() => {
      const { mask, generation, objective, features, target } = runMgd([1, 2]);
      const parameters = extractByKeyPrefix("generator0.", objective.parameters);
      const masked = reference.toNestedArray(features.mul(createFloat64Tensor(mask.flat(), [2, 40, 1, 1, 1])));
      const generated = reference.convolve(
        reference.relu(reference.convolve(masked, parameters["0.weight"], parameters["0.bias"])),
        parameters["2.weight"],
        parameters["2.bias"],
      );
      expect(generation.item()).toBeCloseTo(
        (7e-5 * sum(reference.computeSquaredErrors(generated, reference.toNestedArray(target)))) / 2 / 2,
        12,
      );
    }),
  );
});

describe("simkd", () => {
  const loadHead = ({ weights }) => [weights["head.weight"], weights["head.bias"]].map((array) => copyToDevice(array));

  test(
    "matches the teacher's features through its projector, and gives the classifier no gradient",
    withTensorScope(() => {
      const { losses, teacherValues, network, lossInputs } = runStep("simkd");
      const { weights } = network;
      const body = reference.convolve(
        reference.toNestedArray(lossInputs.batch.input),
        weights["body.weight"],
        weights["body.bias"],
      );
      const projected = [1, 2, 3].reduce(
        (x, i) => reference.relu(reference.batchNorm(reference.convolve(x, weights[`projector0.conv${i}.weight`]))),
        body,
      );
      expect(readLosses(losses)).toEqual({
        features: expect.closeTo(reference.mean(reference.computeSquaredErrors(projected, teacherValues.features)), 10),
      });
      expect(gradients(losses.features, [weights["head.weight"], weights["head.bias"]])).toEqual([null, null]);
    }),
  );

  test(
    "predicts by the mean of the teachers' classifiers, in the student's order of classes",
    withTensorScope(() => {
      const shuffled = createClassifier("shuffled", { classes: [3, 9, 1, 0, 2] });
      const { studentValues } = runStep("simkd", { teachers: [teacherModel, shuffled] });
      const first = reference.classify(
        studentValues.features.map((sample) => sample.slice(0, 5)),
        ...loadHead(teacherModel),
      );
      const second = reference.classify(
        studentValues.features.map((sample) => sample.slice(5)),
        ...loadHead(shuffled),
      );
      const expected = first.flatMap((scores, b) => scores.map((score, c) => (score + second[b][[3, 2, 4, 0][c]]) / 2));
      expect(computeMaxAbsError(studentValues.logits.flat(), expected)).toBeLessThan(1e-12);
    }),
  );

  test(
    "adds a second projector to a student that already has one",
    withTensorScope(() => {
      const { model } = runStep("simkd").objective;
      const { weights } = runStep("simkd", { student: model, teachers: [secondTeacherModel] }).objective.model;
      expect(weights["projector0.conv1.weight"]).toBe(model.weights["projector0.conv1.weight"]);
      expect(weights["projector1.conv1.weight"].shape.slice(0, 2)).toEqual([2, 5]);
    }),
  );
});

test(
  "collaborative matches a peer's logits and the teacher's attention, and trains the peer on labels only",
  withTensorScope(() => {
    const { losses, studentValues, teacherValues, objective, lossInputs } = runStep("collaborative");
    const parameters = extractByKeyPrefix("twin0.", objective.parameters);
    const body = reference.convolve(
      reference.toNestedArray(lossInputs.batch.input),
      parameters["body.weight"],
      parameters["body.bias"],
    );
    const peerLogits = reference.classify(body, parameters["head.weight"], parameters["head.bias"]);
    const expected = {
      labels: reference.crossEntropy(studentValues.logits, LABELS),
      logits: reference.mean(reference.computeSquaredErrors(studentValues.logits, peerLogits)),
      attention:
        1000 *
        reference.mean(
          reference.computeSquaredErrors(
            reference.computeAttentionMaps(studentValues.features),
            reference.computeAttentionMaps(teacherValues.features),
          ),
        ),
      twin: reference.crossEntropy(peerLogits, LABELS),
    };
    expect(readLosses(losses)).toEqual(mapValues(expected, (value) => expect.closeTo(value, 10)));
    expect(gradients(losses.logits, [parameters["body.weight"]])).toEqual([null]);
    expect(gradients(losses.twin, [parameters["body.weight"]])[0].abs().max().item()).toBeGreaterThan(0);
  }),
);

describe("rkd", () => {
  function runRkd(studentValues, teacherValues, logits) {
    const [features, target] = [studentValues, teacherValues].map((values) => tensor(values, [4, 2]));
    const distill = { labelWeight: 0, teacherCorrect: Boolean(logits) };
    const losses = createBaseline("rkd", createShapeOnlyModel({ features }), [createShapeOnlyModel({ features })], {
      distill,
    }).computeLosses({
      student: { features: features.requireGradient_() },
      teachers: [{ features: target, logits }],
      batch: { labels: createInt64Tensor(LABELS) },
    });
    return {
      ...readLosses(losses),
      studentGradients: gradients(total(Object.values(losses)), [features])[0].numbers(),
    };
  }
  const square = [0, 0, 1, 0, 1, 1, 0, 1];

  test(
    "has a moderate gradient where two of the student's samples coincide and the teacher's do not",
    withTensorScope(() => {
      const largest = Math.max(...runRkd([0, 0, 0, 0, 1, 1, 0, 1], square).studentGradients.map(Math.abs));
      expect(largest).toBeGreaterThan(0);
      expect(largest).toBeLessThan(100);
    }),
  );

  test(
    "excludes the angles that involve a sample that the teacher misclassifies",
    withTensorScope(() => {
      const moved = square.with(7, 5);
      expect(runRkd(moved, square).angle).toBeGreaterThan(0.1);
      expect(runRkd(moved, square, createCorrectnessOverride(0, 1, 2)({}).logits).angle).toBe(0);
    }),
  );
});

test(
  "poolToCommonSize pools to the smaller size along each axis",
  withTensorScope(() => {
    const [a, b] = poolToCommonSize(tensor(range(8), [1, 1, 4, 2]), tensor(range(8), [1, 1, 2, 4]));
    expect([a.numbers(), b.numbers()]).toEqual([
      [1, 2, 5, 6],
      [0.5, 2.5, 4.5, 6.5],
    ]);
  }),
);
