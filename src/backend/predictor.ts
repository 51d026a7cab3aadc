import { getPredictionOutput, type ModelCard, type Normalization, type Predictor } from "../core/card.js";
import type { NdArray } from "../core/ndarray.js";
import { selectOutputs } from "../graph/graph.js";
import { isOnnxModel, type TeacherModel } from "../models/model-file.js";
import type { Hardware } from "../torch/device.js";
import { concat, copyToDevice, full } from "../torch/functional.js";
import { scope } from "../torch/scope.js";
import type { Tensor } from "../torch/tensor.js";
import { freezeNetwork } from "./passes/freeze.js";

/** Scales pixel values to [0, 1], for cards that state no mean and standard deviation. */
const UNIT_RANGE_NORMALIZATION = { channels: "rgb", mean: [0], std: [1] } as const;

export function getInputNormalization({ input }: ModelCard): Normalization {
  return "mean" in input ? input : UNIT_RANGE_NORMALIZATION;
}

/** Converts uint8 pixels [B, …, H, W, C], in RGB order if in color, to a float32 model input [B, C, …, H, W]. */
export function normalizePixels(pixels: Tensor, { channels, mean, std }: Normalization): Tensor {
  const [width, channelCount] = pixels.shape.slice(-2);
  const rowLength = width * channelCount;
  // The constants are filled on the device, because a CUDA graph cannot capture a copy from the host. They are
  // repeated along a whole row, because libtorch vectorizes over a row but not over three channels.
  const repeatAlongRow = (channelValues: readonly number[]): Tensor => {
    const perChannel = concat(channelValues.map((value) => full([1], 255 * value, { device: pixels.device })));
    return perChannel.repeat(rowLength / channelValues.length);
  };
  const orderedPixels = channels === "bgr" ? pixels.flip(-1) : pixels;
  const rows = orderedPixels.to("float32").reshape(-1, rowLength);
  const normalizedRows = rows.sub(repeatAlongRow(mean)).div_(repeatAlongRow(std));
  return normalizedRows.reshape(...pixels.shape).moveAxis(-1, 1);
}

/**
 * Freezes `model` on libtorch. The predictor returns `outputName`, by default the task's prediction output. For an ONNX
 * model it returns the model's predictor without taking ownership, and disposing of it does nothing.
 */
export function createEnginePredictor<Card extends ModelCard>(
  model: TeacherModel<Card>,
  hardware: Hardware,
  outputName: string = getPredictionOutput(model.card),
): Predictor<Card> & Disposable {
  const { card } = model;
  if (isOnnxModel(model)) return { card, run: model.predictor.run, dispose() {}, [Symbol.dispose]() {} };
  const network = freezeNetwork(selectOutputs(model.graph, [outputName]), model.weights, hardware);
  const normalization = getInputNormalization(card);
  const run: Predictor["run"] = async (pixels) =>
    scope(() => {
      const input = normalizePixels(copyToDevice(pixels, hardware.device), normalization);
      return network.forward(input)[outputName].to("float32").read() as NdArray<Float32Array>;
    });
  const dispose = (): void => network.dispose();
  return { card, run, dispose, [Symbol.dispose]: dispose };
}

/** Calls `callback` with a predictor for `model`, and then disposes of the predictor. */
export async function withPredictor<Card extends ModelCard, Result>(
  model: TeacherModel<Card>,
  hardware: Hardware,
  callback: (predictor: Predictor<Card>) => Promise<Result>,
): Promise<Result> {
  using predictor = createEnginePredictor(model, hardware);
  return await callback(predictor);
}
