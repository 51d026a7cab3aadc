import { mapValues } from "../../../src/core/collections.js";
import { range } from "../../../src/core/math.js";
import { crossEntropy } from "../../../src/distill/losses/logit.js";
import { listWeights, SYMBOLIC } from "../../../src/graph/graph.js";
import { conv, input, reduce } from "../../../src/graph/layers.js";
import { full, tensor } from "../../../src/torch/functional.js";
import { createBaselineObjective } from "../../../src/train/methods/baseline.js";
import { BASELINES } from "../../../src/train/methods/registry.js";
import { createDeterministicWeight } from "../../support/golden.js";

/** A minimal classification task. */
const task = {
  methods: { taskMethod: undefined },
  createLabelObjective: () => ({
    outputs: { student: ["logits"], teacher: [] },
    terms: ({ student, batch }) => ({ labels: crossEntropy(student.logits, batch.labels) }),
  }),
  findClassOrder: (teacher, student) => student.classes.map((name) => teacher.classes.indexOf(name)),
  createAdapter: () => ({ getInput: (batch) => batch.input, alignOutputs: (outputs) => outputs }),
};

/** Creates a model for clips [B, 2, T, size, size], with one layer of `width` features and a linear classifier. */
export function createClassifier(name, { width = 3, classes = range(4), size = 3 } = {}) {
  const features = conv(input(2, SYMBOLIC, size, size), "body", width);
  const logits = [4, 3, 2].reduce((x, axis) => reduce(x, "mean", axis), conv(features, "head", classes.length));
  const graph = { features, logits };
  const weights = listWeights(graph).map((spec) => [
    spec.key,
    createDeterministicWeight({ ...spec, key: `${name}.${spec.key}` }, 3),
  ]);
  return { card: { architecture: name, classes }, graph, weights: Object.fromEntries(weights) };
}

/** Creates a model that has the shapes of `outputs`, and no layers. */
export function createShapeOnlyModel(outputs) {
  const graph = mapValues(outputs, ({ shape }) => input(...shape.slice(1)));
  const logits = graph.logits ?? input(4);
  return { card: { classes: range(logits.shape[1]) }, graph: { ...graph, logits } };
}

export const createInt64Tensor = (values, device = "cpu") => tensor(values, undefined, { dtype: "int64", device });

/** Returns the objective of `method`, and a function that computes its losses with a numeric `epoch`. */
export function createBaseline(method, student, teachers, { distill, device = "cpu", precision = "float64" } = {}) {
  const recipe = { method, distill, seed: 0, batch: 4, teacher: teachers.map(() => "teacher.safetensors") };
  const objective = createBaselineObjective(BASELINES[method], { task, recipe, student, teachers, device, precision });
  for (const parameter of Object.values(objective.parameters ?? {})) parameter.requireGradient_();
  const computeLosses = ({ epoch = 100, ...lossInputs }) =>
    objective.terms({ ...lossInputs, epoch: full([], epoch, { dtype: precision, device }) });
  return { objective, computeLosses };
}
