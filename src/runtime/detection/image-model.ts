import { UserError } from "../../core/errors.js";
import type { Size } from "../../core/geometry.js";
import { formatShape, type NdArray } from "../../core/ndarray.js";
import type { Session } from "../session.js";

/** An ONNX model that lissom did not export, and which therefore has no model card. */
export type ThirdPartyModel = Pick<Session, "name" | "metadata" | "inputs" | "run">;

/** A model with one float32 image input [1, 3, height, width] and one output of interest. */
interface ImageModel extends Size {
  run(planes: Float32Array): Promise<NdArray<Float32Array>>;
}

interface ImageModelSpec {
  /** The expected kind of model, for error messages. */
  readonly description: string;
  /** The input height or width to use where the model's is dynamic. */
  readonly defaultInputSize: Size;
  isExpectedOutput(shape: readonly number[], inputSize: Size): boolean;
}

/** Validates the input of `model` against `spec` immediately, and its output at each run. */
export function toImageModel(model: ThirdPartyModel, spec: ImageModelSpec): ImageModel {
  const createError = (reason: string): Error => new UserError(`${model.name}: ${reason}. Use ${spec.description}.`);
  const [{ name, dtype, shape }, ...extraInputs] = model.inputs;
  if (extraInputs.length > 0 || dtype !== "float32" || shape.length !== 4 || shape[1] !== 3) {
    throw createError("its input is not one float32 image [1, 3, height, width]");
  }
  const getFixedSize = (axis: number): number | undefined =>
    typeof shape[axis] === "number" && shape[axis] > 0 ? shape[axis] : undefined;
  if ((getFixedSize(0) ?? 1) !== 1) throw createError(`its batch size is fixed at ${shape[0]}, and not at 1`);
  const height = getFixedSize(2) ?? spec.defaultInputSize.height;
  const width = getFixedSize(3) ?? spec.defaultInputSize.width;
  return {
    width,
    height,
    async run(data) {
      const outputs = await model.run({ [name]: { dtype, shape: [1, 3, height, width], data } }).then(
        (outputsByName) => Object.values(outputsByName),
        (error: Error) => Promise.reject(createError(`it fails on a ${height}x${width} image (${error.message})`)),
      );
      const output = outputs.find(
        (candidate) => candidate.dtype === "float32" && spec.isExpectedOutput(candidate.shape, { width, height }),
      );
      if (!output) throw createError(`its output is ${outputs[0].dtype} ${formatShape(outputs[0].shape)}`);
      return output as NdArray<Float32Array>;
    },
  };
}
