// The baseline methods that reuse the teacher's linear classifier: FN and SimKD.

import { applyLinear, computeL2Norm } from "../../backend/kernels/linear.js";
import { getFullPrecision } from "../../backend/network.js";
import { mapValues } from "../../core/collections.js";
import { sum } from "../../core/math.js";
import { countElements } from "../../core/ndarray.js";
import { poolToCommonSize } from "../../distill/losses/feature.js";
import { softCrossEntropy } from "../../distill/losses/logit.js";
import { averageTrailingDims, meanSquaredError, mergeNumbered } from "../../distill/losses/reductions.js";
import { type Graph, listWeights, type Node, type WeightSpec } from "../../graph/graph.js";
import { batchNorm, channelsOf, concat as concatNodes, conv, declareWeightAndBias, relu } from "../../graph/layers.js";
import { initializeWeight, type NamedArrays } from "../../graph/weights.js";
import { CUSTOM_ARCHITECTURE, type Model } from "../../models/model-file.js";
import { concat, copyToDevice, full, stack, tensor } from "../../torch/functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import type { Baseline } from "./baseline.js";
import { FEATURE_OUTPUTS, spatialConv } from "./feature.js";
import {
  assertFeatureMaps,
  assertHasOutput,
  type BaselineContext,
  getClassOrders,
  getModelName,
  requireFeatures,
  throwUnmetRequirement,
} from "./requirements.js";

/** The operators, besides a mean, that may stand between the features and the logits of a linear head. */
const POOLING_OPS = new Set<Node["op"]>(["widen", "averagePool", "loop", "dropout", "reshape"]);

/** Returns the classifier layer, if the path from `features` to `output` has only that layer and average pooling. */
function findLinearHead(output: Node, features: Node): Node | undefined {
  const layers: Node[] = [];
  for (let node = output; node !== features; node = node.inputs[0]) {
    if (node.inputs.length !== 1) return undefined;
    if (!POOLING_OPS.has(node.op) && !(node.op === "reduce" && node.by === "mean")) layers.push(node);
  }
  const [layer] = layers;
  if (layers.length !== 1 || (layer.op !== "conv" && layer.op !== "linear")) return undefined;
  const isPointwise = countElements(layer.weights?.weight.shape ?? []) === channelsOf(output) * channelsOf(features);
  return isPointwise ? layer : undefined;
}

/** Returns the specs of the `weight` and any `bias` of the classifier of `model`. Throws for any other kind of head. */
function getClassifierWeights(context: BaselineContext, model: Model): Readonly<Record<string, WeightSpec>> {
  for (const name of ["logits", "features"]) assertHasOutput(context, [model], name);
  const { logits, features } = model.graph;
  const requirement = `logits that are one linear layer on averaged features, and those of ${getModelName(context, model)} are not`;
  return (
    (logits.shape.length === 2 && findLinearHead(logits, features)?.weights) ||
    throwUnmetRequirement(context, requirement)
  );
}

/** Returns each teacher's `weight` [classes, C] and `bias` [classes], for the student's classes in the student's order. */
function loadTeacherClassifiers(context: BaselineContext): Tensors[] {
  const { teachers, device, precision } = context;
  const dtype = getFullPrecision(precision);
  return getClassOrders(context).map((classOrder, teacherIndex) => {
    const teacher = requireFeatures(context, teachers[teacherIndex]);
    const { weight, bias } = getClassifierWeights(context, teacher);
    const classIndices = tensor(classOrder, undefined, { dtype: "int64", device });
    const loadWeight = ({ key }: WeightSpec): Tensor =>
      copyToDevice(teacher.weights[key], device).to(dtype).indexSelect(0, classIndices);
    return {
      weight: loadWeight(weight).reshape(classOrder.length, -1),
      bias: bias ? loadWeight(bias) : full([classOrder.length], 0, { dtype, device }),
    };
  });
}

const FN_MAX_FEATURE_NORM = 2;

/** Averages `features`, clips their L2 norm to `FN_MAX_FEATURE_NORM`, and applies a classifier. */
function computeNormalizedLogits(features: Tensor, { weight, bias }: Tensors): Tensor {
  const vectors = averageTrailingDims(features, 2);
  const clippedVectors = vectors.div(computeL2Norm(vectors, 1).div(FN_MAX_FEATURE_NORM).atLeast(1));
  return applyLinear(clippedVectors, { weight: weight.reshape(weight.shape[0], -1), bias });
}

/** Feature normalized knowledge distillation (Xu et al., ECCV 2020). */
export const fn: Baseline = {
  defaults: { weight: 9, labelWeight: 1 },
  createLoss(context) {
    const teacherClassifiers = loadTeacherClassifiers(context);
    const studentClassifierSpecs = getClassifierWeights(context, context.student);
    return {
      outputs: FEATURE_OUTPUTS,
      state: mergeNumbered("classifier", teacherClassifiers),
      computeLosses({ student, weights, teacher, teacherIndex }) {
        const studentClassifier = mapValues(studentClassifierSpecs, ({ key }) => weights[key]);
        const studentLogits = computeNormalizedLogits(student.features, studentClassifier);
        const teacherLogits = computeNormalizedLogits(teacher.features, teacherClassifiers[teacherIndex]);
        return { teacher: softCrossEntropy(studentLogits, teacherLogits) };
      },
    };
  },
};

/** SimKD's bottleneck projector: 1×1, 3×3 and 1×1 convolutions, each with batch norm and ReLU. */
function buildProjector(features: Node, key: string, channelCount: number): Node {
  const normalizeAndActivate = (x: Node, index: number): Node => relu(batchNorm(x, `${key}.bn${index}`));
  const reduced = normalizeAndActivate(conv(features, `${key}.conv1`, Math.ceil(channelCount / 2), { bias: false }), 1);
  const hidden = normalizeAndActivate(spatialConv(reduced, `${key}.conv2`, channelsOf(reduced), false), 2);
  return normalizeAndActivate(conv(hidden, `${key}.conv3`, channelCount, { bias: false }), 3);
}

/** Applies one projector for each of `channelCounts` to the features of `graph`, and concatenates their channels. */
function buildProjectedFeatures(graph: Graph, channelCounts: readonly number[]): Node {
  // A student that is initialized from a SimKD model already has projectors.
  const existingCount = listWeights(graph).filter(({ key }) => /^projector\d+\.conv1\./.test(key)).length;
  const projections = channelCounts.map((channelCount, index) =>
    buildProjector(graph.features, `projector${existingCount + index}`, channelCount),
  );
  return projections.length > 1 ? concatNodes(projections, 1) : projections[0];
}

/** Returns `graph` with each classifier output recomputed from the new `features`, using `classifierWeights`. */
function replaceClassifier(graph: Graph, features: Node, classifierWeights: Record<string, WeightSpec>): Graph {
  function rebuildNode(node: Node): Node {
    if (node === graph.features) return features;
    const source = rebuildNode(node.inputs[0]);
    if (node.weights) return { ...node, inputs: [source], weights: classifierWeights };
    return { ...node, inputs: [source], shape: node.shape.with(1, channelsOf(source)) };
  }
  const isClassifierOutput = (output: Node): boolean =>
    findLinearHead(output, graph.features)?.weights?.weight.key === classifierWeights.weight.key;
  return { ...mapValues(graph, (output) => (isClassifierOutput(output) ? rebuildNode(output) : output)), features };
}

/** The student's backbone, then the projectors, then the mean of the teachers' classifiers, as a custom architecture. */
function createProjectedStudent(context: BaselineContext, channelCounts: readonly number[]): Model {
  const { student, recipe } = context;
  const teacherClassifiers = loadTeacherClassifiers(context);
  const { key, shape } = getClassifierWeights(context, student).weight;
  const head = declareWeightAndBias(key.replace(/\.weight$/, ""), shape.with(1, sum(channelCounts)), shape[0], {});
  const graph = replaceClassifier(student.graph, buildProjectedFeatures(student.graph, channelCounts), head);

  const teacherWeights = teacherClassifiers.map(({ weight }) => weight);
  const headWeight = concat(teacherWeights, 1).div(teacherClassifiers.length);
  const headBias = stack(teacherClassifiers.map(({ bias }) => bias)).mean(0);
  const existingWeights: NamedArrays = {
    ...student.weights,
    [head.weight.key]: headWeight.reshape(...head.weight.shape).read(),
    [head.bias.key]: headBias.read(),
  };
  const weights = listWeights(graph).map((spec) => [
    spec.key,
    existingWeights[spec.key] ?? initializeWeight(spec, recipe.seed),
  ]);
  return { card: { ...student.card, architecture: CUSTOM_ARCHITECTURE }, graph, weights: Object.fromEntries(weights) };
}

/** SimKD (Chen et al., CVPR 2022). No gradient reaches the classifier, so it keeps the teacher's weights. */
export const simkd: Baseline = {
  defaults: { weight: 1 },
  createLoss(context) {
    assertFeatureMaps(context, "features");
    const channelCounts = context.teachers.map(({ graph }) => channelsOf(graph.features));
    return {
      outputs: FEATURE_OUTPUTS,
      model: createProjectedStudent(context, channelCounts),
      computeLosses({ student, teacher, teacherIndex }) {
        const firstChannel = sum(channelCounts.slice(0, teacherIndex));
        const projectedFeatures = student.features.slice(1, firstChannel, firstChannel + channelCounts[teacherIndex]);
        return { features: meanSquaredError(...poolToCommonSize(projectedFeatures, teacher.features)) };
      },
    };
  },
};
