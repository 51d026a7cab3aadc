import { describe, expect, test } from "vitest";
import { Network } from "../../../src/backend/network.js";
import { freezeNetwork } from "../../../src/backend/passes/freeze.js";
import { fuseGraph } from "../../../src/backend/passes/fuse.js";
import { mean } from "../../../src/core/math.js";
import { countMacs, countParameters } from "../../../src/graph/count.js";
import { listNodes, listWeights } from "../../../src/graph/graph.js";
import { initialWeights, matchWeightsToGraph } from "../../../src/graph/weights.js";
import { describeGaitCheckpoint } from "../../../src/tasks/gait/import.js";
import { buildGaitModel, getModelModality, listGaitModelNames } from "../../../src/tasks/gait/models/registry.js";
import { gradients } from "../../../src/torch/autograd.js";
import { getFastestPrecision } from "../../../src/torch/device.js";
import { concat, copyToDevice, tensor, total } from "../../../src/torch/functional.js";
import { liveTensorCount, scope } from "../../../src/torch/scope.js";
import { call } from "../../../src/torch/tensor.js";
import { devices, withTensorScope } from "../../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../../support/golden.js";

test.each([
  ["gaitbase", 19_290_304, 35.3],
  ["deepgaitv2-10", 20_324_288, 41.6],
  ["deepgaitv2-14", 22_046_912, 56.1],
  ["deepgaitv2-22", 25_492_160, 85.2],
  ["skeletongait++", 25_568_608, 91.6],
  ["swingait", 25_539_136, 77.6],
  ["gaitset", 2_594_592, 3.3],
  ["gaitpart", 1_204_000, 3.2],
  ["gaitgl", 3_096_673 + 64 * 128 * (3000 - 74), 12.6],
])("%s has the reference parameter and MAC counts", (name, parameterCount, gmacs) => {
  const graph = buildGaitModel(name, 3000);
  expect(countParameters(graph)).toBe(parameterCount);
  expect(countMacs(graph, 30) / 1e9).toBeCloseTo(gmacs, 1);
});

test("countMacs is proportional to the frame count, after GaitGL repeats short clips", () => {
  const gaitBase = buildGaitModel("gaitbase", 5);
  const gaitGl = buildGaitModel("gaitgl", 5);
  expect(countMacs(gaitBase, 10) * 3).toBe(countMacs(gaitBase, 30));
  expect([1, 2].map((frameCount) => countMacs(gaitGl, frameCount))).toEqual(
    [3, 4].map((frameCount) => countMacs(gaitGl, frameCount)),
  );
});

test("initialWeights follows OpenGait's initialization", () => {
  const weights = initialWeights(buildGaitModel("deepgaitv2-10-w16", 5), 0);
  const getMaxWeight = (key) => weights[key].data.reduce((a, b) => Math.max(a, b));
  expect(getMaxWeight("layer4.0.shortcut3d.weight")).toBeCloseTo(Math.sqrt(6 / (256 * 3)), 3);
  expect(getMaxWeight("FCs.fc_bin")).toBeCloseTo(Math.sqrt(6 / (128 * 256 + 16 * 256)), 4);
  const squaredDeviations = [...weights["BNNecks.bn1d.weight"].data].map((scale) => (scale - 1) ** 2);
  expect(Math.sqrt(mean(squaredDeviations))).toBeCloseTo(0.02, 2);
});

describe.each(devices)("on %s", (device) => {
  describe.each([
    ["gaitbase-w8", 256, 16, true],
    ["gaitenergy-w16", 64, 16, true],
    ["deepgaitv2-14-w8", 256, 16, true],
    ["skeletongait++-10-w32", 256, 16, true],
    ["swingait-small", 256, 15, true],
    ["gaitset", 256, 62, false],
    ["gaitpart", 128, 16, false],
    ["gaitgl", 128, 64, true],
  ])("%s", (name, embeddingDim, partCount, hasLogits) => {
    const graph = buildGaitModel(name, 5);
    const weights = createDeterministicWeights(graph, 3);
    const channelCount = getModelModality(name) === "silhouette" ? 1 : 3;
    const createClips = (frameCount) =>
      copyToDevice(createDeterministicArray("input", [2, channelCount, frameCount, 64, 44], Math.abs), device);
    const loadNetwork = (load, precision = "float32") => load(graph, weights, { device, precision });

    test(
      "gives the same embeddings frozen per sample as unfrozen in a batch, for any clip length",
      withTensorScope(() => {
        const network = loadNetwork(Network.load);
        const frozen = loadNetwork(freezeNetwork);
        for (const frameCount of [1, 2, 7]) {
          const clips = createClips(frameCount);
          const { embeddings, logits } = network.forward(clips);
          expect(embeddings.shape).toEqual([2, embeddingDim, partCount]);
          expect(logits?.shape).toEqual(hasLogits ? [2, 5, partCount] : undefined);
          const perSampleEmbeddings = [0, 1].map((i) => frozen.forward(clips.slice(0, i, i + 1)).embeddings);
          expect(computeRelativeError(concat(perSampleEmbeddings), embeddings)).toBeLessThan(1e-4);
        }
        for (const loadedNetwork of [network, frozen]) loadedNetwork.dispose();
      }),
    );

    test(
      "approximates float32 in bfloat16, with channels-last features and a float32 head",
      withTensorScope(() => {
        const networks = [
          loadNetwork(freezeNetwork),
          loadNetwork(Network.load, "bfloat16"),
          loadNetwork(freezeNetwork, "bfloat16"),
        ];
        const [referenceOutputs, ...bfloat16Outputs] = networks.map((network) => network.forward(createClips(4)));
        for (const { embeddings } of bfloat16Outputs) {
          expect(computeRelativeError(embeddings, referenceOutputs.embeddings)).toBeLessThan(2e-2);
          expect(computeRelativeError(embeddings.to("bfloat16"), embeddings)).toBeGreaterThan(0);
        }
        // Where bfloat16 is only emulated, libtorch's 3D convolution is not channels-last.
        for (const { features } of getFastestPrecision(device) === "bfloat16" ? bfloat16Outputs : [referenceOutputs]) {
          expect(call("is_contiguous", features.moveAxis(1, -1))).toBe(true);
        }
        for (const loadedNetwork of networks) loadedNetwork.dispose();
      }),
    );

    test("has a nonzero gradient for every parameter, and leaks no tensor", () => {
      const initialTensorCount = liveTensorCount();
      scope(() => {
        const network = loadNetwork(Network.load);
        const seeds = tensor([1, 2], [2], { dtype: "int64", device });
        const { features, ...outputs } = network.forward(createClips(4), { training: true, seeds });
        const loss = total(Object.values(outputs).map((output) => output.exp().mean()));
        const parameterGradients = gradients(loss, Object.values(network.parameters));
        expect(
          Object.keys(network.parameters).filter((_, i) => !(parameterGradients[i]?.abs().max().item() > 0)),
        ).toEqual([]);
        network.dispose();
      });
      expect(liveTensorCount()).toBe(initialTensorCount);
    });
  });
});

test("the backbone of a frozen DeepGaitV2 fuses into convolutions only", () => {
  const graph = { features: buildGaitModel("deepgaitv2-14-w8", 5).features };
  const frozen = freezeNetwork(graph, createDeterministicWeights(graph), { device: "cpu", precision: "float32" });
  expect(new Set(listNodes(fuseGraph(frozen.graph)).map(({ op }) => op))).toEqual(new Set(["input", "conv"]));
  frozen.dispose();
});

test("the drop-path rate increases linearly from 0 to 0.1 over SwinGait's blocks", () => {
  const rates = listNodes(buildGaitModel("swingait", 5)).flatMap((node) => (node.op === "dropout" ? [node.rate] : []));
  expect(rates.map((rate) => Math.round(100 * rate))).toEqual([0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10]);
});

test.each(listGaitModelNames())("the layers of %s round-trip through JSON", (name) => {
  const layers = listNodes(buildGaitModel(name, 5)).map(({ inputs, shape, ...layer }) => layer);
  expect(JSON.parse(JSON.stringify(layers))).toEqual(layers);
});

test.each([
  ["gaitbse", /Did you mean "gaitbase"/],
  ["deepgait2-22-w16", /Did you mean "deepgaitv2-22-w16"/],
  ["swingait-w16", /has a fixed width/],
  ["gaitbase-w0", /the width \(0\) must be from 1 to 64/],
  ["constructor", /Choose from gaitbase, /],
])("buildGaitModel rejects the name %s", (name, message) => {
  expect(() => buildGaitModel(name, 5)).toThrow(message);
});

describe("describeGaitCheckpoint", () => {
  const createWeightShapes = (name) =>
    Object.fromEntries(listWeights(buildGaitModel(name, 7)).map(({ key, shape }) => [key, { shape }]));
  function describeWeights(checkpointWeights, model) {
    const { card, weights } = describeGaitCheckpoint(
      { weights: checkpointWeights, otherKeys: [] },
      { model },
      "file.pt",
    );
    return { architecture: card.architecture, classes: card.classes, weights };
  }

  test.each([...listGaitModelNames(), ...listGaitModelNames(16)])(
    "detects %s and drops its teachers' weights",
    (name) => {
      const teacherEntries = Object.entries(createWeightShapes("swingait")).map(([key, value]) => [
        `teacher_models.0.${key}`,
        value,
      ]);
      const classes = buildGaitModel(name, 7).logits ? 7 : 0;
      const weights = createWeightShapes(name);
      expect(describeWeights({ ...Object.fromEntries(teacherEntries), ...weights })).toEqual({
        architecture: name,
        classes,
        weights,
      });
    },
  );

  test("detects the architecture despite a missing weight, so that loading can report its key", () => {
    const { "layer3.1.sbn.bias": _, ...incompleteWeights } = createWeightShapes("deepgaitv2-22");
    const { architecture, classes, weights } = describeWeights(incompleteWeights);
    expect(() => matchWeightsToGraph(buildGaitModel(architecture, classes), weights, "file.pt")).toThrow(
      "file.pt: layer3.1.sbn.bias is missing.",
    );
  });

  test.each(["gaitset-w64", "gaitset-w4-d8"])("detects the sizes of %s", (name) => {
    expect(describeWeights(createWeightShapes(name)).architecture).toBe(name);
  });

  test("converts the keys and the part order of the GaitSet authors' checkpoint", () => {
    const shapes = Object.values(createWeightShapes("gaitset-w4-d8"));
    const getLayers = (prefix, branch) =>
      Object.entries(createWeightShapes("gaitset-w4-d8"))
        .filter(([key]) => key.startsWith(prefix))
        .sort()
        .map(([, weight], index) => [`${branch}_layer${index + 1}.conv.weight`, weight]);
    // Each weight of the head is the index of its part.
    const data = Float32Array.from({ length: 62 * 16 * 8 }, (_, index) => Math.floor(index / (16 * 8)));
    const { architecture, weights } = describeWeights({
      ...Object.fromEntries([...getLayers("set_block", "set"), ...getLayers("gl_block", "gl")]),
      "fc_bin.0": { dtype: "float32", shape: [62, 16, 8], data },
    });
    expect(architecture).toBe("gaitset-w4-d8");
    expect(Object.keys(weights)).toHaveLength(shapes.length);
    expect(weights).toMatchObject(createWeightShapes(architecture));
    const getSourcePart = (part) => weights["Head.fc_bin"].data[part * 16 * 8];
    // These are each branch's first strip of 16, last strip of 16, first strip of 2, and whole body.
    expect([0, 15, 28, 30].map(getSourcePart)).toEqual([30, 45, 2, 0]);
    expect([31, 46, 59, 61].map(getSourcePart)).toEqual([46, 61, 4, 1]);
  });

  test("accepts the size 128x88 for silhouette models only", () => {
    const describeAtSize = (name, size) =>
      describeGaitCheckpoint({ weights: createWeightShapes(name), otherKeys: [] }, { size }, "file.pt");
    const size = { width: 88, height: 128 };
    for (const name of ["gaitbase", "gaitset", "gaitpart-large", "gaitgl-large", "swingait"]) {
      expect(describeAtSize(name, size).card.input).toMatchObject(size);
      expect(buildGaitModel(name, 7, size).embeddings.shape).toEqual(buildGaitModel(name, 7).embeddings.shape);
    }
    expect(() => describeAtSize("skeletongait++", size)).toThrow("must be 64x44 for a model that reads skeleton maps");
    expect(() => describeAtSize("gaitset", { width: 64, height: 64 })).toThrow("must be 64x44 or 128x88");
  });

  test("uses the model option instead of detection", () => {
    expect(describeWeights(createWeightShapes("gaitbase"), "gaitgl").architecture).toBe("gaitgl");
  });

  test("rejects an unknown architecture and a stem that is too wide", () => {
    expect(() => describeWeights({ "fc.weight": { shape: [2, 2] } })).toThrow(
      /^file\.pt: .*Its keys are fc\.weight\.$/,
    );
    const wideWeights = {
      ...createWeightShapes("gaitbase"),
      "Backbone.forward_block.conv1.conv.weight": { shape: [128, 1, 3, 3] },
    };
    expect(() => describeWeights(wideWeights)).toThrow(/^file\.pt: .*128 channels/);
  });
});
