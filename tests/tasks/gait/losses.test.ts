import { describe, expect, test } from "vitest";
import { mapValues } from "../../../src/core/collections.js";
import { range } from "../../../src/core/math.js";
import { computeDecoupledLoss, computeSoftTargetLoss } from "../../../src/distill/losses/logit.js";
import { computeGapRecovered } from "../../../src/experiments/significance.js";
import { findTeacherClassIndices } from "../../../src/tasks/gait/defaults.js";
import { computeIdentityLoss, createGaitObjective, tripletLoss } from "../../../src/tasks/gait/losses.js";
import { buildGaitModel } from "../../../src/tasks/gait/models/registry.js";
import { matchPartsByRegion } from "../../../src/tasks/gait/part-alignment.js";
import { GAIT_RECIPE_SPEC, PAPER_LOSS } from "../../../src/tasks/gait/recipes.js";
import { createTeacherTargets } from "../../../src/tasks/gait/teacher-targets.js";
import { gradients } from "../../../src/torch/autograd.js";
import { copyToDevice, tensor } from "../../../src/torch/functional.js";
import { devices, withTensorScope } from "../../support/engine.js";
import { computeMaxAbsError, computeRelativeError, createDeterministicArray } from "../../support/golden.js";
import { hasSharedData, readSharedJson } from "../../support/shared.js";

const createLabels = (values, device) => tensor(values, undefined, { dtype: "int64", device });

/** Creates the objective for models with these outputs, and computes its losses. */
function evaluateObjective(loss, student, teachers, labels, data = []) {
  const createStubModel = (outputs) => ({
    graph: outputs,
    card: { architecture: "model", classes: outputs.logits?.shape[1] },
  });
  const recipe = GAIT_RECIPE_SPEC.schema.parse({
    loss: { ...PAPER_LOSS, ...loss },
    data,
    teacher: teachers.map(() => "teacher.safetensors"),
  });
  const objective = createGaitObjective({
    recipe,
    student: createStubModel(student),
    teachers: teachers.map(createStubModel),
    precision: "float32",
    device: labels.device,
  });
  for (const parameter of Object.values(objective.parameters)) parameter.requireGradient_();
  return { objective, terms: objective.terms({ student, teachers, batch: { labels } }) };
}

function createOutputs(name, { embeddingDim = 6, partCount = 4 } = {}) {
  const createOutput = (key, channelCount) =>
    copyToDevice(createDeterministicArray(`${name}.${key}`, [4, channelCount, partCount]))
      .to("float64")
      .requireGradient_();
  return { embeddings: createOutput("embeddings", embeddingDim), logits: createOutput("logits", 5) };
}
const computeExampleLosses = (loss, teachers, student = createOutputs("student")) => ({
  student,
  ...evaluateObjective(loss, student, teachers, createLabels([0, 0, 3, 3])),
});
const computeGradient = (loss, input) => gradients(loss, [input])[0];

test(
  "tripletLoss averages over the triplets that violate the margin, with unequal class sizes",
  withTensorScope(() => {
    // Anchor 0 violates the margin by 0.2 with positive 1; anchor 1 by 2.2 with positive 0, and by 0.2 with itself;
    // anchor 2 by 0.2 with itself against negative 1.
    const loss = tripletLoss(tensor([0, 2, 2], [3, 1, 1], { dtype: "float64" }), createLabels([0, 0, 1]), 0.2);
    expect(loss.item()).toBeCloseTo((0.2 + 2.2 + 0.2 + 0.2) / 4, 12);
  }),
);

test(
  "identical embeddings give finite losses and gradients",
  withTensorScope(() => {
    const embeddings = tensor(Array(4 * 6 * 4).fill(0.5), [4, 6, 4], { dtype: "float64" }).requireGradient_();
    const { terms } = computeExampleLosses({}, [{ ...createOutputs("a"), embeddings: embeddings.detach() }], {
      ...createOutputs("b"),
      embeddings,
    });
    const values = [terms.triplet, terms.boundary].flatMap((loss) => [
      loss.item(),
      ...computeGradient(loss, embeddings).numbers(),
    ]);
    expect(values.every(Number.isFinite)).toBe(true);
  }),
);

describe.each(["ensemble", "mean", "sum"])("with teachers combined by %s", (combine) => {
  test.each([
    ...["kl", "mse", "dkd", "swap", "substitute"].map((decisionForm) => ["decision", "logits", { decisionForm }]),
    ...["boundary", "mse"].map((boundaryForm) => ["boundary", "embeddings", { boundaryForm }]),
  ])(
    "the GaitKD %s loss has a nonzero gradient for the student's %s (%j), with unequal part counts",
    withTensorScope((lossName, output, overrides) => {
      const { student, terms } = computeExampleLosses({ combine, ...overrides }, [
        createOutputs("a", { partCount: 3 }),
        createOutputs("b", { partCount: 6 }),
      ]);
      const gradient = computeGradient(terms[lossName], student[output]);
      expect(
        gradient
          .slice(2, 0, 3)
          .abs()
          .sum([0, 1])
          .numbers()
          .every((partMagnitude) => partMagnitude > 1e-5),
      ).toBe(true);
    }),
  );
});

test(
  "combine=ensemble and combine=mean give equal decision gradients but different boundary gradients",
  withTensorScope(() => {
    const [ensemble, mean, sum] = ["ensemble", "mean", "sum"].map((combine) =>
      computeExampleLosses({ combine }, [createOutputs("a"), createOutputs("b")]),
    );
    const decisionGradients = [ensemble, mean].map(({ terms, student }) =>
      computeGradient(terms.decision, student.logits),
    );
    const boundaryGradients = [ensemble, mean].map(({ terms, student }) =>
      computeGradient(terms.boundary, student.embeddings),
    );
    expect(computeRelativeError(...decisionGradients)).toBeLessThan(1e-12);
    expect(computeRelativeError(...boundaryGradients)).toBeGreaterThan(0.1);
    for (const lossName of ["decision", "boundary"])
      expect(sum.terms[lossName].item()).toBeCloseTo(2 * mean.terms[lossName].item(), 12);
  }),
);

test(
  "createGaitObjective adds a trainable projection for a teacher with a larger embedding dimension",
  withTensorScope(() => {
    const student = mapValues(createOutputs("student"), (output) => output.to("float32"));
    const widerTeacher = mapValues(createOutputs("a", { embeddingDim: 9 }), (output) => output.to("float32"));
    const { objective, terms } = computeExampleLosses({}, [widerTeacher], student);
    const { projection0 } = objective.parameters;
    expect(projection0.shape).toEqual([4, 6, 9]);
    for (const gradient of gradients(terms.boundary, [projection0, student.embeddings]))
      expect(gradient.abs().max().item()).toBeGreaterThan(0);
    expect(() => computeExampleLosses({}, [widerTeacher, createOutputs("b")])).toThrow(
      /requires equal teacher embedding dimensions.*loss.combine=mean/,
    );
  }),
);

test(
  "createGaitObjective accepts a teacher without logits in a run without labels only if the decision loss is disabled",
  withTensorScope(() => {
    const { embeddings } = createOutputs("a");
    expect(() => computeExampleLosses({}, [{ embeddings }])).toThrow(/no "logits" output.*--method boundary/);
    expect(Object.keys(computeExampleLosses({ decision: 0 }, [{ embeddings }]).terms)).toEqual([
      "triplet",
      "identity",
      "boundary",
    ]);
  }),
);

test(
  "a teacher without logits teaches the cosines to its centered class means, over the labelled samples so far",
  withTensorScope(() => {
    const createEmbeddings = (...points) => tensor(points.flat(), [points.length, 2, 1]);
    const createModel = (classes) => ({ graph: { embeddings: createEmbeddings([0, 0]) }, card: { classes } });
    const targets = createTeacherTargets(
      { student: createModel(3), teachers: [createModel(0)], recipe: { loss: {} }, precision: "float32" },
      ["logits"],
    );
    const computeLogits = (points, labels, labelledRows) =>
      targets
        .compute({
          teachers: [{ embeddings: createEmbeddings(...points) }],
          batch: { labels: createLabels(labels) },
          labelledRows,
        })[0]
        .logits.numbers();
    computeLogits([[11, 10]], [0]);
    // The center is (10, 10), and class 2 has no samples. The unlabelled sample changes no prototype.
    const logits = computeLogits(
      [
        [9, 10],
        [13, 14],
      ],
      [1, 0],
      1,
    );
    expect(targets.outputNames).toEqual(["embeddings"]);
    expect(computeMaxAbsError(logits, [-1, 1, 0, 0.6, -0.6, 0])).toBeLessThan(1e-6);
  }),
);

test(
  "with labels, a teacher without logits gives the student's logits a gradient",
  withTensorScope(() => {
    const toFloat32 = (outputs) => mapValues(outputs, (output) => output.to("float32"));
    const student = toFloat32(createOutputs("student"));
    const { embeddings } = toFloat32(createOutputs("a"));
    const { terms } = evaluateObjective({}, student, [{ embeddings }], createLabels([0, 0, 3, 3]), ["walks"]);
    expect(computeGradient(terms.decision, student.logits).abs().max().item()).toBeGreaterThan(0);
  }),
);

test(
  "the centered boundary loss ignores an offset that all of the teacher's embeddings have",
  withTensorScope(() => {
    const toFloat32 = (outputs) => mapValues(outputs, (output) => output.to("float32"));
    const [student, teacher] = ["student", "a"].map((name) => toFloat32(createOutputs(name)));
    const computeBoundary = (boundaryForm, embeddings) =>
      computeExampleLosses({ boundaryForm }, [{ ...teacher, embeddings }], student).terms.boundary.item();
    const expected = computeBoundary("boundary", teacher.embeddings.sub(teacher.embeddings.mean(0)));
    expect(computeBoundary("centered", teacher.embeddings.add(5))).toBe(expected);
    expect(computeBoundary("boundary", teacher.embeddings.add(5))).not.toBe(expected);
  }),
);

test("matchPartsByRegion pairs each strip with the teacher's strip of the same rows", () => {
  const matchParts = (...names) =>
    matchPartsByRegion(
      ...names.map((architecture) => ({ card: { architecture }, graph: buildGaitModel(architecture, 2) })),
    );
  expect(matchParts("gaitbase", "gaitpart")).toBeUndefined();
  expect(matchParts("gaitset-w8", "gaitset")).toBeUndefined();
  expect(matchParts("gaitbase", "gaitset")).toEqual(range(16).map((strip) => 31 + strip));
  expect(matchParts("gaitbase", "gaitgl")).toEqual(range(16).map((strip) => 33 + 2 * strip));
  expect(matchParts("gaitbase", "swingait").slice(-2)).toEqual([13, 14]);
});

test(
  "the logit losses and their gradients are finite for two classes and very large logits",
  withTensorScope(() => {
    const [student, teacher] = [
      [60_000, -60_000, 1, 2],
      [-60_000, 60_000, 2, 1],
    ].map((values) => tensor(values, [2, 2]).requireGradient_());
    for (const loss of [
      computeDecoupledLoss(student, teacher, createLabels([0, 1]), 4, 8),
      computeSoftTargetLoss(student, teacher, 4),
    ]) {
      expect([...loss.numbers(), ...computeGradient(loss.mean(), student).numbers()].every(Number.isFinite)).toBe(true);
    }
  }),
);

test("findTeacherClassIndices matches by subject ID, or by OpenGait's sorted order for a teacher without IDs", () => {
  const student = { classes: 2, people: { train: ["ann", "cy"], validation: ["bo"] } };
  expect(findTeacherClassIndices({ classes: 3, people: { train: ["cy", "di", "ann"] } }, student)).toEqual([2, 0]);
  expect(findTeacherClassIndices({ classes: 2 }, student)).toEqual([0, 1]);
  expect(findTeacherClassIndices({ classes: 3 }, student)).toEqual([0, 2]);
  expect(findTeacherClassIndices({ classes: 4 }, student)).toBeUndefined();
  expect(findTeacherClassIndices({ classes: 2, people: { train: ["ann", "di"] } }, student)).toBeUndefined();
});

test("computeGapRecovered returns the student's gain as a percentage of the teacher's gain over the control", () => {
  expect([computeGapRecovered(65, 60, 80), computeGapRecovered(55, 60, 80), computeGapRecovered(65, 60, 60)]).toEqual([
    25,
    -25,
    null,
  ]);
});

describe.skipIf(!hasSharedData)("the reference implementations of OpenGait and GaitKD", () => {
  const DECISION_FORMS = {
    gaitKl: "kl",
    gaitLogitMse: "mse",
    gaitDkd: "dkd",
    gaitKlSwap: "swap",
    gaitKlSubstitute: "substitute",
  };

  function computeNamedLoss(name, { margin, scale, temperature, smoothing }, student, teachers, labels) {
    if (name === "triplet") return tripletLoss(student, labels, margin);
    if (name === "smoothedCe") return computeIdentityLoss(student, labels, { scale, smoothing });
    const toModelOutputs = (output) => ({ embeddings: output, logits: output });
    const overrides =
      name === "gaitBoundary"
        ? { boundary: 1, boundaryMargin: margin }
        : { decisionForm: DECISION_FORMS[name], scale, temperature };
    const { terms } = evaluateObjective(
      { combine: "sum", ...overrides },
      toModelOutputs(student),
      teachers.map(toModelOutputs),
      labels,
    );
    return name === "gaitBoundary" ? terms.boundary : terms.decision;
  }

  test.each(devices)(
    "losses and gradients match on %s",
    withTensorScope((device) => {
      const cases = readSharedJson("golden/losses.json").cases.filter(({ source }) => /gait/i.test(source));
      expect(cases).toHaveLength(24);
      for (const { name, inputs, params, loss, gradients: expectedGradients } of cases) {
        const expectClose = (actual, expectedValues) =>
          expect(computeMaxAbsError(actual, expectedValues), name).toBeLessThanOrEqual(
            1e-5 + 1e-4 * Math.max(...expectedValues.map(Math.abs)),
          );
        const { student, labels, ...teachers } = mapValues(inputs, ({ data, shape }) =>
          tensor(data, shape, { device }),
        );
        const labelTensor = labels?.to("int64") ?? createLabels([0, 1, 2], device);
        const actual = computeNamedLoss(
          name.split("/")[0],
          params,
          student.requireGradient_(),
          Object.values(teachers),
          labelTensor,
        );
        expectClose(actual, [loss]);
        expectClose(computeGradient(actual, student), expectedGradients.student.data);
      }
    }),
  );
});
