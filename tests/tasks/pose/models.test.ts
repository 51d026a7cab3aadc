import { describe, expect, test } from "vitest";
import { Network } from "../../../src/backend/network.js";
import { freezeNetwork } from "../../../src/backend/passes/freeze.js";
import { readSafetensors } from "../../../src/formats/safetensors.js";
import { countMacs, countParameters } from "../../../src/graph/count.js";
import { listWeights } from "../../../src/graph/graph.js";
import { input } from "../../../src/graph/layers.js";
import { buildMobileNetStages } from "../../../src/models/mobilenet.js";
import { heatmapError } from "../../../src/tasks/pose/losses.js";
import { buildPoseModel } from "../../../src/tasks/pose/models/registry.js";
import { gradients } from "../../../src/torch/autograd.js";
import { copyToDevice, full, total } from "../../../src/torch/functional.js";
import { scope } from "../../../src/torch/scope.js";
import { devices, withTensorScope } from "../../support/engine.js";
import {
  computeRelativeError,
  createDeterministicArray,
  createDeterministicWeight,
  createDeterministicWeights,
} from "../../support/golden.js";
import { getSharedPath, hasSharedData, readSharedJson } from "../../support/shared.js";

const getInputSize = ([, , height, width]) => ({ width, height });

test.each([
  ["hourglass-8x256", 16, 256, 25_594_624, 28.09],
  ["hourglass-4x256", 16, 256, 13_018_816, 15.36],
  ["hourglass-1x256", 16, 256, 3_586_960, 5.8],
  ["hourglass-4x128", 16, 256, 3_287_936, 3.91],
  ["hourglass-4x32", 16, 256, 218_000, 0.27],
  ["hrnet-w32", 17, 192, 28_536_113, 7.65],
  ["hrnet-w48", 17, 192, 63_595_745, 15.69],
])("buildPoseModel(%s) has the reference's parameter and MAC counts", (name, joints, width, parameters, gmacs) => {
  const graph = buildPoseModel(name, joints, { width, height: 256 });
  expect(countParameters(graph)).toBe(parameters);
  expect(countMacs(graph) / 1e9).toBeCloseTo(gmacs, 2);
});

test.each([
  ["resnet18", 11_689_512 - 513_000, 512],
  ["resnet50", 25_557_032 - 2_049_000, 2048],
])(
  "buildPoseModel(%s) has the parameters of torchvision's backbone and a deconvolution head",
  (name, backboneParameterCount, channels) => {
    const headParameterCount = (channels + 256 + 256) * 256 * 16 + 3 * 2 * 256 + 257 * 17;
    expect(countParameters(buildPoseModel(name, 17, { width: 192, height: 256 }))).toBe(
      backboneParameterCount + headParameterCount,
    );
  },
);

test("buildMobileNetStages matches timm's mobilenetv2 without its last stage and classifier", () => {
  const backbone = { y: buildMobileNetStages(input(3, 64, 64)).at(-1) };
  expect(countParameters(backbone)).toBe(3_504_872 - 473_920 - 412_160 - 1_281_000);
  expect(Object.fromEntries(listWeights(backbone).map(({ key, shape }) => [key, shape]))).toMatchObject({
    "conv_stem.weight": [32, 3, 3, 3],
    "blocks.0.0.conv_pw.weight": [16, 32, 1, 1],
    "blocks.3.3.conv_dw.weight": [384, 1, 3, 3],
    "blocks.5.2.conv_pwl.weight": [160, 960, 1, 1],
  });
});

test("buildPyraNet uses pyramid blocks down to 1/16 of the input, at any input size", () => {
  const listKeys = (size) =>
    listWeights(buildPoseModel("pyranet-1x36", 5, { width: size, height: size })).map(({ key }) => key);
  const blocks = listKeys(256).flatMap((key) => key.match(/^(.*)\.pyramid\.3\.weight$/)?.[1] ?? []);
  const inHourglass = ["1.0", "2.0", "2.1", "2.2", "3.0", "3.1", "3.2"].map((position) => `hg.0.hg.${position}.0`);
  expect(blocks.sort()).toEqual([...inHourglass, "layer1.0", "layer2.0", "layer3.0"]);
  expect(listKeys(64)).toEqual(listKeys(256));
});

describe.each(devices)("buildPoseModel on %s", (device) => {
  test.each([
    "mobilenetv2",
    "hourglass-2x16",
    "hourglass-1x16-b2",
    "pyranet-2x36",
    "hrnet-w32",
    "resnet18",
    "resnet50",
  ])(
    "%s outputs heatmaps at stride 4, matches its frozen form, and has a gradient for every parameter",
    withTensorScope((name) => {
      const graph = buildPoseModel(name, 5, { width: 64, height: 128 });
      const weights = createDeterministicWeights(graph);
      const hardware = { device, precision: "float32" };
      const [network, frozen] = [Network.load, freezeNetwork].map((load) => load(graph, weights, hardware));
      const images = copyToDevice(createDeterministicArray("input", [2, 3, 128, 64]), device);
      const { heatmaps } = network.forward(images);
      expect(heatmaps.shape).toEqual([2, 5, 32, 16]);
      expect(computeRelativeError(frozen.forward(images).heatmaps, heatmaps)).toBeLessThan(1e-4);

      const loss = network.forward(images, { training: true }).heatmaps.square().mean();
      const parameterGradients = gradients(loss, Object.values(network.parameters));
      const hasGradient = (key, i) => key.endsWith(".bias") || parameterGradients[i].abs().max().item() > 0;
      expect(
        Object.keys(network.parameters).filter((key, i) => !parameterGradients[i] || !hasGradient(key, i)),
      ).toEqual([]);
      for (const loaded of [network, frozen]) loaded.dispose();
    }),
  );
});

test.each([
  ["hourglas-2x64", 128, /Did you mean "hourglass-2x64"/],
  ["hourglass-2x30", 128, /multiple of 4/],
  ["hourglass-2x64", 96, /multiples of 64, not 96x96/],
])("buildPoseModel rejects %s at size %d", (name, size, message) => {
  expect(() => buildPoseModel(name, 5, { width: size, height: size })).toThrow(message);
});

describe.skipIf(!hasSharedData)("buildPoseModel against the reference implementation", () => {
  test("createDeterministicWeight matches the reference's values", () => {
    for (const example of readSharedJson("golden/fill-rule.json").tensors.slice(0, 5)) {
      expect([...createDeterministicWeight(example, example.gain).data.slice(0, 4)]).toEqual(example.first);
    }
  });

  test.each(["hourglass-4x128", "hourglass-8x256", "hrnet-w32", "hrnet-w48"])(
    "%s has the same weight keys and shapes",
    (name) => {
      const { keys, inputShape, config, convLinearMacs } = readSharedJson("golden/state-dicts.json")[name];
      const graph = buildPoseModel(name, config.joints, getInputSize(inputShape));
      const expected = keys.filter(([key]) => !key.endsWith("num_batches_tracked"));
      expect(new Map(listWeights(graph).map(({ key, shape }) => [key, shape]))).toEqual(new Map(expected));
      expect(countMacs(graph)).toBe(convLinearMacs);
    },
  );

  async function loadGoldenCase(name, caseName) {
    const { file, gain, joints, cases } = readSharedJson("golden/models/index.json").models[name];
    const { tensors } = await readSafetensors(getSharedPath(`golden/models/${file}`));
    const { inputShape } = cases[caseName.replace("64", "")];
    const graph = buildPoseModel(name, joints, getInputSize(inputShape));
    const expectGoldenOutputs = (actual) => {
      for (const [key, { tolerance }] of Object.entries(cases[caseName].tensors)) {
        expect(computeRelativeError(actual[key], tensors[`${caseName}/${key}`]), key).toBeLessThan(tolerance);
      }
    };
    return {
      graph,
      weights: createDeterministicWeights(graph, gain),
      input: createDeterministicArray("input", inputShape),
      expectGoldenOutputs,
    };
  }

  describe.each(devices)("on %s", (device) => {
    test.each(["hourglass-4x128", "hourglass-8x256", "hrnet-w32"])(
      "%s has the same outputs, frozen and unfrozen",
      async (name) => {
        const { graph, weights, input, expectGoldenOutputs } = await loadGoldenCase(name, "eval");
        for (const load of [Network.load, freezeNetwork]) {
          const network = load(graph, weights, { device, precision: "float32" });
          scope(() => expectGoldenOutputs(network.forward(copyToDevice(input, device))));
          network.dispose();
        }
      },
    );

    test.each([
      ["train", "float32"],
      ["train64", "float64"],
    ])("hourglass-4x128 matches in %s: loss, gradients and batch norm statistics", async (caseName, precision) => {
      const { graph, weights, input, expectGoldenOutputs } = await loadGoldenCase("hourglass-4x128", caseName);
      const network = Network.load(graph, weights, { device, precision });
      scope(() => {
        const stacks = network.forward(copyToDevice(input, device), { training: true, outputs: ["heatmaps.*"] });
        const targetArray = createDeterministicArray("target", [2, 16, 32, 32], (u) => (u + 1) / 2);
        const target = copyToDevice(targetArray, device).to(precision);
        const weight = full([2, 16], 1, { device });
        const loss = total(Object.values(stacks).map((stack) => heatmapError(stack, target, weight)));
        const parameterGradients = gradients(loss, Object.values(network.parameters));
        const gradientEntries = Object.keys(network.parameters).map((key, i) => [`grad/${key}`, parameterGradients[i]]);
        const weightEntries = Object.entries(network.weights).map(([key, value]) => [`after/${key}`, value]);
        expectGoldenOutputs({ ...stacks, loss, ...Object.fromEntries([...gradientEntries, ...weightEntries]) });
      });
      network.dispose();
    });
  });
});
