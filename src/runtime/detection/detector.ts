import { UserError } from "../../core/errors.js";
import { computeArea, intersectRectangles, type PersonBox, type Size } from "../../core/geometry.js";
import { type Pixels, toRgbPlanes } from "../../core/image.js";
import { type ThirdPartyModel, toImageModel } from "./image-model.js";
import { applyNms, computeIou } from "./nms.js";
import { parseUltralyticsMetadata, type UltralyticsMetadata } from "./ultralytics.js";
import { type DetectorFormat, findDetectorFormat } from "./yolo-outputs.js";

/** Returns a bounding box for each person in an image. */
export type Detector = (image: Pixels) => Promise<readonly PersonBox[]>;

const DESCRIPTION = "an ONNX export of a YOLOX or Ultralytics YOLO detector";
const DEFAULT_INPUT_SIZE = { width: 640, height: 640 };
const PADDING_VALUE = 114;
const NMS_IOU_THRESHOLD = 0.5;
/** NMS takes quadratic time, so it receives only this many candidates. A person has about 10. */
const MAX_NMS_CANDIDATES = 1000;

/** Resizes `image` to `scaledSize` and pads it on the right and bottom to `inputSize`. Returns [3, H, W]. */
function letterboxImage(image: Pixels, scaledSize: Size, inputSize: Size, { pixels }: DetectorFormat): Float32Array {
  const planes = new Float32Array(3 * computeArea(inputSize)).fill(PADDING_VALUE);
  const rgbPlanes = toRgbPlanes(image, scaledSize);
  for (const [channel, plane] of (pixels.channels === "bgr" ? rgbPlanes.reverse() : rgbPlanes).entries()) {
    for (let y = 0; y < scaledSize.height; y++) {
      const row = plane.subarray(y * scaledSize.width, (y + 1) * scaledSize.width);
      planes.set(row, (channel * inputSize.height + y) * inputSize.width);
    }
  }
  return pixels.range === 255 ? planes : planes.map((intensity) => intensity / 255);
}

/** Returns the index of the class to detect: "person", or the only class. Without metadata it is 0, as in COCO. */
function findPersonClass(modelName: string, metadata?: UltralyticsMetadata): number {
  if (!metadata) return 0;
  const { task, classNames } = metadata;
  if (!["detect", "pose", "segment"].includes(task)) {
    throw new UserError(`${modelName}: it is an Ultralytics "${task}" model. Use a detect, pose or segment model.`);
  }
  const classIndex = classNames.length === 1 ? 0 : classNames.findIndex((name) => /^person$/i.test(name));
  if (classIndex >= 0) return classIndex;
  throw new UserError(
    `${modelName}: none of its ${classNames.length} classes is named "person". Use a model with that class, or with only one.`,
  );
}

/** Wraps a YOLOX or Ultralytics model. It runs the model once on a blank image, to identify and validate its output. */
export async function createDetector(model: ThirdPartyModel): Promise<Detector> {
  const metadata = parseUltralyticsMetadata(model.metadata);
  const personClass = findPersonClass(model.name, metadata);
  const network = toImageModel(model, {
    description: DESCRIPTION,
    defaultInputSize: metadata?.inputSize ?? DEFAULT_INPUT_SIZE,
    isExpectedOutput: (shape, inputSize) => findDetectorFormat(shape, inputSize, metadata) !== undefined,
  });
  // The input range is not known yet, and zero is within that of every format.
  const blankOutput = await network.run(new Float32Array(3 * computeArea(network)));
  const format = findDetectorFormat(blankOutput.shape, network, metadata) as DetectorFormat;
  function throwInvalidOutput(reason: string): never {
    throw new UserError(`${model.name}: it has the output shape of ${format.name}, but ${reason}. Use ${DESCRIPTION}.`);
  }
  const decodingContext = { inputSize: network, personClass, throwInvalidOutput };
  format.decode(blankOutput, decodingContext);

  return async (image) => {
    const scale = Math.min(network.width / image.width, network.height / image.height);
    const [width, height] = [image.width, image.height].map((size) => Math.max(1, Math.round(size * scale)));
    const output = await network.run(letterboxImage(image, { width, height }, network, format));
    const candidates = format
      .decode(output, decodingContext)
      .sort((a, b) => b.score - a.score)
      .slice(0, MAX_NMS_CANDIDATES);
    return applyNms(candidates, (a, b) => computeIou(a, b) > NMS_IOU_THRESHOLD)
      .map(({ x, y, width, height, score }) => {
        const imageBox = { x: x / scale, y: y / scale, width: width / scale, height: height / scale };
        return { ...intersectRectangles(imageBox, { ...image, x: 0, y: 0 }), score };
      })
      .filter((box) => computeArea(box) > 0);
  };
}
