import { expect, test } from "vitest";
import { mapValues } from "../../src/core/collections.js";
import { gradients } from "../../src/torch/autograd.js";
import { tensor, total } from "../../src/torch/functional.js";
import { devices, withTensorScope } from "../support/engine.js";
import { computeMaxAbsError } from "../support/golden.js";
import { hasSharedData, readSharedJson } from "../support/shared.js";
import { createBaseline, createClassifier, createShapeOnlyModel } from "../train/methods/classifiers.js";

const CASE_COUNTS = { kd: 3, dkd: 3, lskd: 2, at: 2, rkd: 3, fn: 2 };

/** Returns the model, outputs and weights of one `role`, "student" or "teacher", of a reference case. */
function createCaseModel(method, role, inputs) {
  if (method === "fn") {
    const [feature, weight, bias] = ["Feature", "Weight", "Bias"].map((part) => inputs[role + part]);
    const weights = { "head.weight": weight, "head.bias": bias };
    const model = createClassifier(role, { width: weight.shape[1], classes: [0, 1, 2, 3, 4, 5] });
    return {
      model: { ...model, weights: mapValues(weights, (weight) => weight.read()) },
      outputs: { features: feature },
      weights,
    };
  }
  const stages = Object.keys(inputs).filter((name) => name.startsWith(role));
  const outputs =
    method === "at"
      ? Object.fromEntries(stages.map((name, index) => [`stages.${index}`, inputs[name]]))
      : { [method === "rkd" ? "features" : "logits"]: inputs[role] };
  return { model: createShapeOnlyModel(outputs), outputs };
}

test
  .skipIf(!hasSharedData)
  .each(devices.flatMap((device) => Object.keys(CASE_COUNTS).map((method) => [method, device])))(
  "%s and its gradients match the reference code on %s",
  withTensorScope((method, device) => {
    const cases = readSharedJson("golden/losses.json").cases.filter(({ name }) => name.split("/")[0] === method);
    expect(cases).toHaveLength(CASE_COUNTS[method]);
    for (const { name, inputs: arrays, loss, gradients: expectedGradients } of cases) {
      const expectClose = (actual, expected) =>
        expect(computeMaxAbsError(actual, expected), name).toBeLessThanOrEqual(
          1e-5 + 1e-4 * Math.max(...expected.map(Math.abs)),
        );
      const inputs = mapValues(arrays, ({ data, shape }) => tensor(data, shape, { device }));
      const differentiableInputs = Object.keys(expectedGradients).map((key) => inputs[key].requireGradient_());
      const [student, teacher] = ["student", "teacher"].map((role) => createCaseModel(method, role, inputs));
      const options = { distill: { weight: 1, labelWeight: 0 }, device, precision: "float32" };
      const losses = createBaseline(method, student.model, [teacher.model], options).computeLosses({
        student: student.outputs,
        weights: student.weights,
        teachers: [teacher.outputs],
        batch: { labels: inputs.labels?.to("int64") },
      });
      const actual = total(Object.values(losses));
      expectClose(actual, [loss]);
      const actualGradients = gradients(actual, differentiableInputs);
      for (const [index, { data }] of Object.values(expectedGradients).entries())
        expectClose(actualGradients[index], data);
    }
  }),
);
