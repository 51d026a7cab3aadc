import { IMAGENET_NORMALIZATION } from "../../../core/card.js";
import { UserError } from "../../../core/errors.js";
import { IMPORTED_ONNX_ARCHITECTURE, type ImportedOnnxModel } from "../../../onnx/import/imported-model.js";
import {
  detectInputAxes,
  type NormalizationOptions,
  type PreprocessingSpec,
  resolveImportedInputSize,
  resolveNormalization,
} from "../../../onnx/import/preprocessing.js";
import {
  type OnnxImportSpec,
  type ProbedOutput,
  probeOutputs,
  throwUnsupportedOutputs,
} from "../../../onnx/import/wrapper.js";
import { parseUltralyticsMetadata } from "../../../runtime/detection/ultralytics.js";
import { toCardSkeleton } from "../../../runtime/pose/skeleton.js";
import { type PoseImportOptions, resolveModelSkeleton } from "./checkpoint.js";
import type { KeypointLayout } from "./keypoint-nodes.js";
import {
  describeCoordinateOutputs,
  findKeypointOutputs,
  hasInputAspectRatio,
  resolveKeypointLayout,
} from "./keypoint-outputs.js";
import { assertOptionsDetermined, findSkeletonForData, type ImportDataOptions } from "./required-options.js";

interface PoseOnnxImportOptions
  extends Pick<PoseImportOptions, "skeleton" | "size" | "udp">,
    NormalizationOptions,
    ImportDataOptions {
  /** The names of the outputs to use. By default they are detected from their shapes. */
  readonly output?: readonly string[];
  readonly keypointValues?: KeypointLayout["values"];
  readonly keypointUnits?: KeypointLayout["units"];
}

/** The conversion of an imported model's outputs to heatmaps [B, K, h, w]. */
type HeatmapConversion = Pick<OnnxImportSpec, "outputShape" | "emitPostprocessing">;

// The joint, row and column axes of a heatmap output in each layout.
const NCHW_AXES = [1, 2, 3];
const NHWC_AXES = [3, 1, 2];

const SUPPORTED_OUTPUTS =
  "heatmaps, two SimCC vectors, the keypoints of MoveNet, MediaPipe or Ultralytics, or coordinates that " +
  "--keypoint-values and --keypoint-units describe";

/** Finds the last output that is shaped like heatmaps of the input. In a stacked network, the last is the most accurate. */
function findHeatmapOutput(
  outputs: readonly ProbedOutput[],
  preprocessing: PreprocessingSpec,
): HeatmapConversion | undefined {
  const axisOrders = preprocessing.axes.layout === "NCHW" ? [NCHW_AXES, NHWC_AXES] : [NHWC_AXES, NCHW_AXES];
  for (const output of outputs.filter(({ shape }) => shape.length === 4).reverse()) {
    const axes = axisOrders.find(([, rowAxis, columnAxis]) =>
      hasInputAspectRatio(preprocessing, output.shape[rowAxis], output.shape[columnAxis]),
    );
    if (!axes) continue;
    return {
      outputShape: axes.map((axis) => output.shape[axis]),
      emitPostprocessing: (onnx, getValue) => onnx.transpose(getValue(output), 0, ...axes),
    };
  }
  return undefined;
}

/** Infers the preprocessing, postprocessing and card of an ONNX model that outputs heatmaps or keypoints. */
export async function describePoseOnnx(
  model: ImportedOnnxModel,
  options: PoseOnnxImportOptions,
): Promise<OnnxImportSpec> {
  const layout = resolveKeypointLayout({ values: options.keypointValues, units: options.keypointUnits });
  const metadata = parseUltralyticsMetadata(model.metadata);
  if (metadata && metadata.task !== "pose") {
    throw new UserError(
      `${model.name}: this is an Ultralytics "${metadata.task}" model, which has no keypoints. Import a pose model. ` +
        "A person detector needs no import: pass it as --detector.",
    );
  }
  const inputAxes = detectInputAxes(model, ["NCHW", "NHWC"], [3]);
  const axes = { ...inputAxes, batchSize: inputAxes.batchSize ?? metadata?.nmsBatchSize };
  const size = resolveImportedInputSize(model, axes, options.size ?? (axes.width ? undefined : metadata?.inputSize));
  const probePreprocessing = {
    ...size,
    axes,
    normalization: resolveNormalization(model, options, IMAGENET_NORMALIZATION),
  };
  const outputs = await probeOutputs(model, probePreprocessing, options.output);
  const keypoints = layout
    ? describeCoordinateOutputs(model.name, outputs, layout, size)
    : findKeypointOutputs(outputs, size, metadata);
  if (keypoints && options.udp) {
    throw new UserError(`--udp applies to heatmaps, but ${model.name} outputs keypoints. Remove it.`);
  }
  const { outputShape, emitPostprocessing } = keypoints
    ? { ...keypoints, outputShape: [keypoints.jointCount, 3] }
    : (findHeatmapOutput(outputs, probePreprocessing) ?? throwUnsupportedOutputs(model, outputs, SUPPORTED_OUTPUTS));
  const normalization = resolveNormalization(model, options, keypoints?.normalization ?? IMAGENET_NORMALIZATION);
  const [jointCount] = outputShape;
  const skeletonOption = options.skeleton ?? keypoints?.skeleton;
  const resolved = {
    // With `data`, the caller also scores the other order.
    channels: options.channels ?? (keypoints?.normalization || options.data ? normalization.channels : undefined),
    skeleton: skeletonOption
      ? await resolveModelSkeleton(jointCount, skeletonOption, model.name)
      : await findSkeletonForData(jointCount, options),
  };
  assertOptionsDetermined(resolved, jointCount, model.name);
  return {
    card: {
      task: "pose",
      architecture: IMPORTED_ONNX_ARCHITECTURE,
      input: { ...size, ...normalization },
      skeleton: toCardSkeleton(resolved.skeleton),
      ...(keypoints ? { codec: "keypoints" } : { udp: options.udp }),
    },
    preprocessing: { ...probePreprocessing, normalization },
    outputShape,
    emitPostprocessing,
  };
}
