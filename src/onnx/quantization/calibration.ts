import { createExecutor } from "../../backend/executor.js";
import { getNodeWeights } from "../../backend/passes/rewrite.js";
import { getInputNormalization, normalizePixels } from "../../backend/predictor.js";
import { mapValues } from "../../core/collections.js";
import { range, sum } from "../../core/math.js";
import { countElements, createFloat32Array, type NdArray } from "../../core/ndarray.js";
import { Random } from "../../core/random.js";
import { listNodes, type Node } from "../../graph/graph.js";
import { gradients, withoutGradients } from "../../torch/autograd.js";
import { copyToDevice } from "../../torch/functional.js";
import { scope } from "../../torch/scope.js";
import type { Tensor } from "../../torch/tensor.js";
import type { ExportModule } from "../export/simplify.js";
import { computeWeightScales, INT8_KERNEL_WEIGHT_MAX, quantizeSymmetric } from "../export/weight-encoding.js";
import { createConsumerLookup, getQuantizationPoint } from "./node-properties.js";
import { computeQuantizationError, computeQuantParams, type QuantParams } from "./quant-params.js";

/** The candidate fractions of the observed range. A smaller scale can be worth clipping rare values. */
const CLIPPING_RATIOS = [1, 0.7, 0.5];
/** Only every fourth batch measures sensitivity, because its backward pass costs several forward passes. */
const SENSITIVITY_BATCH_INTERVAL = 4;

// The sensitivity of a tensor is the squared error that quantizing it causes in the model's output.

export interface ActivationCalibration {
  readonly quantParams: QuantParams;
  readonly sensitivity: number;
}

export interface Calibration {
  /** For the output of each node, the quantization parameters with the lowest sensitivity. */
  readonly activations: ReadonlyMap<Node, ActivationCalibration>;
  /** The sensitivity of the weight of each convolution. */
  readonly weightSensitivities: ReadonlyMap<Node, number>;
}

/** Returns the outputs of `nodes` for a batch of uint8 `pixels`. */
export function computeActivations({ card, weights }: ExportModule, nodes: readonly Node[], pixels: NdArray): Tensor[] {
  const input = normalizePixels(copyToDevice(pixels), getInputNormalization(card)).requireGradient_();
  const executeGraph = createExecutor(Object.fromEntries(nodes.entries()), weights);
  return Object.values(executeGraph(input, {}));
}

/** Returns, for each of `nodes`, one set of quantization parameters per clipping ratio. */
function computeCandidateParams(
  module: ExportModule,
  nodes: readonly Node[],
  batches: readonly NdArray[],
): QuantParams[][] {
  const batchRanges = batches.map((pixels) =>
    withoutGradients(() => computeActivations(module, nodes, pixels).map((x) => [x.min().item(), x.max().item()])),
  );
  return nodes.map((_, nodeIndex) => {
    const extremes = batchRanges.flatMap((nodeRanges) => nodeRanges[nodeIndex]);
    const min = Math.min(...extremes);
    const max = Math.max(...extremes);
    return CLIPPING_RATIOS.map((ratio) => computeQuantParams(ratio * min, ratio * max));
  });
}

/** Returns the first-order estimate Σ (error · gradient)². The error is computed in a scope that frees it at once. */
function estimateSensitivity(gradient: Tensor, computeError: () => Tensor): number {
  return withoutGradients(() => computeError().mul_(gradient).square_().sum().item());
}

function computeWeightQuantizationError(weight: Tensor): Tensor {
  const scales = computeWeightScales(weight, 0, INT8_KERNEL_WEIGHT_MAX);
  return quantizeSymmetric(weight, scales).mul(scales).sub(weight);
}

/**
 * Measures activation ranges and sensitivities on `batches` of uint8 pixels. The gradient of a random projection of
 * the output weights the error of every layer in one backward pass. Quantizing one layer at a time would take hundreds
 * of forward passes.
 */
export function calibrateModel(module: ExportModule, batches: readonly NdArray[]): Calibration {
  const nodes = listNodes(module.graph);
  const getConsumers = createConsumerLookup(module.graph);
  const random = new Random("calibration");
  const observedNodes = nodes.filter((node) => getQuantizationPoint(node, getConsumers) === node);
  const convNodes = nodes.filter((node) => node.op === "conv" && !node.transposed);
  const candidateParams = computeCandidateParams(module, observedNodes, batches);

  /** `activations` is indexed by observed node and then by candidate, and `weights` by convolution. */
  function measureSensitivities(pixels: NdArray): { activations: number[][]; weights: number[] } {
    const weights = mapValues(module.weights, (weight) => weight.detach().requireGradient_());
    const convWeights = convNodes.map((node) => getNodeWeights(node, weights).weight);
    const activations = computeActivations({ ...module, weights }, observedNodes, pixels);
    const output = activations[activations.length - 1];
    const signs = range(countElements(output.shape)).map(() => 2 * random.integer(2) - 1);
    const projection = output.mul(copyToDevice(createFloat32Array(signs, output.shape))).sum();
    const allGradients = gradients(projection, [...activations, ...convWeights]) as Tensor[];
    const weightGradients = allGradients.slice(activations.length);
    return {
      activations: activations.map((activation, index) =>
        candidateParams[index].map((params) =>
          estimateSensitivity(allGradients[index], () => computeQuantizationError(activation, params)),
        ),
      ),
      weights: convWeights.map((weight, index) =>
        estimateSensitivity(weightGradients[index], () => computeWeightQuantizationError(weight)),
      ),
    };
  }

  const measurements = batches
    .filter((_, index) => index % SENSITIVITY_BATCH_INTERVAL === 0)
    .map((pixels) => scope(() => measureSensitivities(pixels)));

  function selectBestCandidate(node: Node): ActivationCalibration {
    const nodeIndex = observedNodes.indexOf(getQuantizationPoint(node, getConsumers));
    return candidateParams[nodeIndex]
      .map((quantParams, candidateIndex) => ({
        quantParams,
        sensitivity: sum(measurements.map(({ activations }) => activations[nodeIndex][candidateIndex])),
      }))
      .reduce((best, candidate) => (candidate.sensitivity < best.sensitivity ? candidate : best));
  }

  return {
    activations: new Map(nodes.map((node) => [node, selectBestCandidate(node)])),
    weightSensitivities: new Map(
      convNodes.map((node, index) => [node, sum(measurements.map(({ weights }) => weights[index]))]),
    ),
  };
}
