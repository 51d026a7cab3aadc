import { describe, expect, test } from "vitest";
import { Network } from "../../../src/backend/network.js";
import { freezeNetwork } from "../../../src/backend/passes/freeze.js";
import { readSafetensors } from "../../../src/formats/safetensors.js";
import { countMacs, countParameters } from "../../../src/graph/count.js";
import { listWeights } from "../../../src/graph/graph.js";
import { matchWeightsToGraph } from "../../../src/graph/weights.js";
import { describeGaitCheckpoint } from "../../../src/tasks/gait/import.js";
import { buildGaitModel } from "../../../src/tasks/gait/models/registry.js";
import { gradients } from "../../../src/torch/autograd.js";
import { arange, copyToDevice, tensor } from "../../../src/torch/functional.js";
import { scope } from "../../../src/torch/scope.js";
import { devices } from "../../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../../support/golden.js";
import { getSharedPath, hasSharedData, readSharedJson } from "../../support/shared.js";

const REFERENCE_NAMES = {
  gaitbase: "gaitbase",
  "deepgaitv2-10": "deepgaitv2-p3d-10",
  "deepgaitv2-14": "deepgaitv2-p3d-14",
  "deepgaitv2-22": "deepgaitv2-p3d-22",
  "skeletongait++": "skeletongait++",
  "skeletongait++-10": "skeletongait++-b1111-ccpg",
  swingait: "swingait",
  "swingait-small": "swingait-b1122-ccpg",
  gaitset: "gaitset",
  gaitpart: "gaitpart",
  gaitgl: "gaitgl",
};

async function loadReferenceCase(name) {
  const { file, gain, classes, cases } = readSharedJson("golden/models/index.json").models[REFERENCE_NAMES[name]];
  const { tensors } = await readSafetensors(getSharedPath(`golden/models/${file}`));
  const graph = buildGaitModel(name, classes);
  const createClips = (caseName) => createDeterministicArray("input", cases[caseName].inputShape, (u) => (u + 1) / 2);
  const expectReferenceOutputs = (caseName, actual) => {
    for (const [key, { shape, tolerance }] of Object.entries(cases[caseName].tensors)) {
      if (key !== "loss") expect(actual[key].shape, key).toEqual(shape);
      expect(computeRelativeError(actual[key], tensors[`${caseName}/${key}`]), `${caseName}/${key}`).toBeLessThan(
        tolerance,
      );
    }
  };
  return { graph, weights: createDeterministicWeights(graph, gain), cases, createClips, expectReferenceOutputs };
}

/** Computes the cross-entropy of 16·logits with label smoothing 0.1, plus the mean square of the embeddings. */
function computeReferenceLoss({ embeddings, logits }, labels) {
  const classes = logits.shape[1];
  const tensorOptions = { dtype: logits.dtype, device: logits.device };
  const isLabel = tensor(labels, [labels.length, 1, 1], tensorOptions).eq(arange(classes, tensorOptions).unsqueeze(1));
  const smoothedLabels = isLabel
    .to(logits.dtype)
    .mul(0.9)
    .add(0.1 / classes);
  return embeddings.square().mean().sub(logits.mul(16).logSoftmax(1).mul(smoothedLabels).sum(1).mean());
}

describe.skipIf(!hasSharedData)("gait models compared with OpenGait", () => {
  test.each(Object.entries(REFERENCE_NAMES))(
    "%s has the reference keys, shapes and counts, and can be imported",
    (name, referenceName) => {
      const { keys, outputShape, parameters, convLinearMacs } =
        readSharedJson("golden/state-dicts.json")[referenceName];
      const classes = outputShape.logits?.[1] ?? 0;
      const graph = buildGaitModel(name, classes);
      const requiredKeys = keys.filter(([key]) => !/num_batches_tracked|relative_position_index/.test(key));
      expect(new Map(listWeights(graph).map(({ key, shape }) => [key, shape]))).toEqual(new Map(requiredKeys));
      expect(countParameters(graph)).toBe(parameters);
      expect(countMacs(graph, 30)).toBe(convLinearMacs);

      const checkpoint = { weights: Object.fromEntries(keys.map(([key, shape]) => [key, { shape }])), otherKeys: [] };
      const { card, weights: importedWeights } = describeGaitCheckpoint(checkpoint, {}, "file.pt");
      const description = { architecture: card.architecture, classes: card.classes, weights: importedWeights };
      expect(description).toMatchObject({ architecture: name, classes });
      expect(matchWeightsToGraph(graph, description.weights, "file.pt")).toEqual(description.weights);
    },
  );

  describe.each(devices)("on %s", (device) => {
    test.each(["gaitbase", "deepgaitv2-22", "skeletongait++", "swingait", "gaitset", "gaitpart", "gaitgl"])(
      "%s matches the reference outputs, unfrozen and frozen",
      async (name) => {
        const { graph, weights, cases, createClips, expectReferenceOutputs } = await loadReferenceCase(name);
        for (const load of [Network.load, freezeNetwork]) {
          const network = load(graph, weights, { device, precision: "float32" });
          for (const caseName of Object.keys(cases).filter((key) => key.startsWith("eval"))) {
            scope(() => expectReferenceOutputs(caseName, network.forward(copyToDevice(createClips(caseName), device))));
          }
          network.dispose();
        }
      },
    );

    test.each([
      ["train", "float32"],
      ["train64", "float64"],
    ])("gaitbase matches the reference loss, gradients and running statistics in %s", async (caseName, precision) => {
      const { graph, weights, cases, createClips, expectReferenceOutputs } = await loadReferenceCase("gaitbase");
      const network = Network.load(graph, weights, { device, precision });
      scope(() => {
        const outputs = network.forward(copyToDevice(createClips("train"), device), { training: true });
        const loss = computeReferenceLoss(outputs, cases.train.labels);
        const parameterGradients = gradients(loss, Object.values(network.parameters));
        const gradientEntries = Object.keys(network.parameters).map((key, i) => [`grad/${key}`, parameterGradients[i]]);
        const updatedWeightEntries = Object.entries(network.weights).map(([key, value]) => [`after/${key}`, value]);
        expectReferenceOutputs(caseName, {
          ...outputs,
          loss,
          ...Object.fromEntries([...gradientEntries, ...updatedWeightEntries]),
        });
      });
      network.dispose();
    });
  });
});
