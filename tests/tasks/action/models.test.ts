import { describe, expect, test } from "vitest";
import { Network } from "../../../src/backend/network.js";
import { freezeNetwork } from "../../../src/backend/passes/freeze.js";
import { addKeyPrefix, mapValues } from "../../../src/core/collections.js";
import { range } from "../../../src/core/math.js";
import { crossEntropy } from "../../../src/distill/losses/logit.js";
import { readSafetensors } from "../../../src/formats/safetensors.js";
import { countMacs, countParameters, inferSampleShapes } from "../../../src/graph/count.js";
import { listWeights } from "../../../src/graph/graph.js";
import { conv, input } from "../../../src/graph/layers.js";
import { initialWeights, matchWeightsToGraph } from "../../../src/graph/weights.js";
import { buildResnetStages } from "../../../src/models/resnet.js";
import { adaptInputChannels } from "../../../src/models/transfer.js";
import { createActionCard } from "../../../src/tasks/action/defaults.js";
import { describeActionCheckpoint } from "../../../src/tasks/action/import.js";
import { buildActionModel } from "../../../src/tasks/action/models/registry.js";
import { warmStartActionModel } from "../../../src/tasks/action/task.js";
import { gradients } from "../../../src/torch/autograd.js";
import { copyToDevice, tensor } from "../../../src/torch/functional.js";
import { scope } from "../../../src/torch/scope.js";
import { devices } from "../../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../../support/golden.js";
import { getSharedPath, hasSharedData, readSharedJson } from "../../support/shared.js";

const CPU = { device: "cpu", precision: "float32" };
const buildGraph = (name, classCount, size = 224, channelCount = 3) =>
  buildActionModel(name, classCount, { width: size, height: size, mean: range(channelCount) });

function createModel(name, classes, seed, clipOptions) {
  const card = createActionCard(name, classes, { size: { width: 32, height: 32 }, ...clipOptions });
  const graph = buildActionModel(name, classes.length, card.input);
  return { card, graph, weights: initialWeights(graph, seed), path: "init.safetensors" };
}

test.each([
  ["i3d", 12_390_789, 111.15],
  ["top-i3d", 10_532_613, 45.36],
  ["top-i3d-k2", 12_113_157, 66.3],
  ["top-i3d-k9", 8_136_453, 37.84],
  ["bottom-i3d", 7_561_605, 102.68],
  ["bottom-i3d-k4", 6_709_125, 100.01],
  ["i2d", 5_703_429, 36.89],
])("%s has %i parameters and %f GMACs", (name, parameters, gmacs) => {
  const graph = buildGraph(name, 101);
  expect(countParameters(graph)).toBe(parameters);
  expect(countMacs(graph, 64) / 1e9).toBeCloseTo(gmacs, 2);
});

test.each([
  ["i3d-w4", 1, 32],
  ["top-i3d-w4", 5, 45],
  ["bottom-i3d-k3-w4", 19, 17],
  ["resnet18", 3, 33],
  ["edgenet-w4", 1, 17],
  ["edgenet-w6", 13, 45],
])("%s on %i frames of size %i has the inferred shapes, and equal logits when frozen", (name, frameCount, size) => {
  const graph = buildGraph(name, 5, size);
  const shapes = inferSampleShapes(graph, frameCount);
  const networks = [Network.load, freezeNetwork].map((load) => load(graph, createDeterministicWeights(graph, 4), CPU));
  scope(() => {
    const [unfrozen, frozen] = networks.map((network) =>
      network.forward(copyToDevice(createDeterministicArray("input", [1, 3, frameCount, size, size]))),
    );
    expect(mapValues(unfrozen, ({ shape }) => shape)).toEqual(mapValues(graph, (node) => shapes.get(node)));
    expect(computeRelativeError(frozen.logits, unfrozen.logits)).toBeLessThan(1e-4);
  });
  for (const network of networks) network.dispose();
});

test("buildActionModel suggests a similar name for an unknown one", () => {
  expect(() => buildGraph("top-i3", 2)).toThrow('Did you mean "top-i3d"?');
});

test("an inflated ResNet initially equals the image ResNet applied to each frame", () => {
  const videoGraph = buildGraph("resnet18", 2, 32);
  const imageGraph = { features: buildResnetStages(input(3, 32, 32), 18)[3] };
  const pretrained = createDeterministicWeights(imageGraph, 4);
  const inflated = Network.load(videoGraph, { ...initialWeights(videoGraph, 0), ...pretrained }, CPU);
  const imageNetwork = Network.load(imageGraph, pretrained, CPU);
  scope(() => {
    const frames = copyToDevice(createDeterministicArray("input", [3, 3, 32, 32]));
    const { features } = inflated.forward(frames.moveAxis(0, 1).unsqueeze(0));
    expect(computeRelativeError(features.moveAxis(2, 0), imageNetwork.forward(frames).features)).toBeLessThan(1e-5);
  });
  for (const network of [inflated, imageNetwork]) network.dispose();
});

describe("warmStartActionModel", () => {
  test("copies the backbone and the classes with matching names, and initializes the other classes randomly", () => {
    const initialModel = createModel("i2d-w4", ["sit", "Push Ups"], 1);
    const init = createModel("i2d-w4", ["a", "b", "pushups"], 2);
    const weights = warmStartActionModel(initialModel, init);
    const key = "logits.conv3d.bias";
    expect([...weights[key].data]).toEqual([initialModel.weights[key].data[0], init.weights[key].data[2]]);
    expect(weights["Mixed_5c.b0.conv3d.weight"]).toBe(init.weights["Mixed_5c.b0.conv3d.weight"]);
    expect(() => warmStartActionModel(createModel("i3d-w4", ["a"], 1), init)).toThrow(
      "is i2d-w4, which cannot initialize i3d-w4",
    );
  });

  test("reports a classifier weight that the new model lacks", () => {
    const init = createModel("i2d-w4", ["a"], 2);
    const graph = { logits: conv(init.graph.features, "logits.conv3d", 1, { bias: false }) };
    const initialModel = { card: init.card, graph, weights: initialWeights(graph, 1) };
    expect(() => warmStartActionModel(initialModel, init)).toThrow("logits.conv3d.bias is unexpected");
  });

  test("adaptInputChannels divides the sum of the RGB weights between the two flow channels", () => {
    const flow = createModel("i2d-w4", ["a"], 1, { stream: "flow" });
    const rgb = createModel("i2d-w4", ["a"], 2);
    const key = "Conv3d_1a_7x7.conv3d.weight";
    const rgbWeights = rgb.weights[key].data;
    const { data, shape } = adaptInputChannels(rgb.weights, flow)[key];
    expect(shape).toEqual([4, 2, 1, 7, 7]);
    const expected = (rgbWeights[147 + 5] + rgbWeights[147 + 49 + 5] + rgbWeights[147 + 98 + 5]) / 2;
    for (const channel of [0, 1]) expect(data[98 + 49 * channel + 5]).toBeCloseTo(expected, 6);
  });
});

const CLIP_OPTIONS = { frames: 64, size: { width: 224, height: 224 } };

test.each(["i2d-w8", "top-i3d-k3-w12", "bottom-i3d-w4", "edgenet-w6"])(
  "describeActionCheckpoint identifies %s",
  async (name) => {
    const checkpoint = { weights: createModel(name, ["a", "b"], 0).weights };
    await expect(describeActionCheckpoint(checkpoint, {}, "x.pt")).rejects.toThrow("--frames");
    await expect(describeActionCheckpoint(checkpoint, { frames: 64 }, "x.pt")).rejects.toThrow("--size");
    expect((await describeActionCheckpoint(checkpoint, CLIP_OPTIONS, "x.pt")).card).toMatchObject({
      architecture: name,
      classes: ["0", "1"],
    });
    await expect(describeActionCheckpoint(checkpoint, { classes: ["a"] }, "x.pt")).rejects.toThrow(
      "x.pt: the model has 2 classes",
    );
  },
);

describe.skipIf(!hasSharedData)("reference outputs of pytorch-i3d and GKD", () => {
  const REFERENCES = ["i3d-rgb", "i3d-flow", "top-i3d-rgb", "top-i3d-flow"];
  const getArchitecture = (reference) => reference.replace(/-\w+$/, "");

  async function expectMatchesReference(reference, caseName, load, hardware, computeExtraOutputs = () => ({})) {
    const { file, gain, classes, cases } = readSharedJson("golden/models/index.json").models[reference];
    const { tensors } = await readSafetensors(getSharedPath(`golden/models/${file}`));
    const { inputShape, labels } = cases[caseName.replace("64", "")];
    const model = buildGraph(getArchitecture(reference), classes, inputShape[3], inputShape[1]);
    const graph = { logits: model.logits.inputs[0], pooled: model.logits, Mixed_5c: model.features };
    const network = load(graph, createDeterministicWeights(graph, gain), hardware);
    scope(() => {
      const outputs = network.forward(copyToDevice(createDeterministicArray("input", inputShape), hardware.device), {
        training: !!labels,
      });
      const actual = {
        ...outputs,
        Mixed_5c_spatial_mean: outputs.Mixed_5c.mean([3, 4]),
        ...computeExtraOutputs(network, outputs, labels),
      };
      for (const [key, { tolerance }] of Object.entries(cases[caseName].tensors)) {
        expect(computeRelativeError(actual[key], tensors[`${caseName}/${key}`]), key).toBeLessThan(tolerance);
      }
    });
    network.dispose();
  }

  test.each(REFERENCES)("%s imports, and has the reference keys, shapes and MAC count", async (reference) => {
    const { keys, parameters, convLinearMacs } = readSharedJson("golden/state-dicts.json")[reference];
    const checkpoint = { weights: Object.fromEntries(keys.map(([key, shape]) => [key, { shape }])) };
    const options = reference.startsWith("i3d") ? {} : CLIP_OPTIONS;
    const { card, weights } = await describeActionCheckpoint(checkpoint, options, "file.pt");
    expect([card.architecture, card.input.stream].join("-")).toBe(reference);
    const graph = buildActionModel(card.architecture, 400, card.input);
    expect(Object.keys(matchWeightsToGraph(graph, weights, "file.pt"))).toHaveLength(listWeights(graph).length);
    expect([countParameters(graph), countMacs({ logits: graph.logits }, 64)]).toEqual([parameters, convLinearMacs]);
  });

  describe.each(devices)("on %s", (device) => {
    test.each(REFERENCES)("%s matches in inference, frozen and unfrozen", async (reference) => {
      await expectMatchesReference(reference, "eval", freezeNetwork, { device, precision: "float32" });
      await expectMatchesReference(reference, "eval2", Network.load, { device, precision: "float32" });
    });

    test.each([
      ["train", "float32"],
      ["train64", "float64"],
    ])("top-i3d matches in %s: loss, gradients and running statistics", (caseName, precision) =>
      expectMatchesReference(
        "top-i3d-rgb",
        caseName,
        Network.load,
        { device, precision },
        ({ parameters, weights }, { pooled }, labels) => {
          const loss = crossEntropy(pooled, tensor(labels, undefined, { dtype: "int64", device }));
          const parameterGradients = gradients(loss, Object.values(parameters));
          const gradientEntries = Object.keys(parameters).map((key, i) => [`grad/${key}`, parameterGradients[i]]);
          return { loss, ...Object.fromEntries(gradientEntries), ...addKeyPrefix("after/", weights) };
        },
      ),
    );
  });
});
