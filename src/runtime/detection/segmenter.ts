import { computeArea, type Size, scaleToShortSide } from "../../core/geometry.js";
import {
  bicubicFilter,
  binarizeFrame,
  type GrayFrame,
  type Pixels,
  resizePlane,
  toRgbPlanes,
} from "../../core/image.js";
import { type ThirdPartyModel, toImageModel } from "./image-model.js";

/** Returns a mask with the frame's aspect ratio, in which people are 255 and the background is 0. */
export type Segmenter = (frame: Pixels) => Promise<GrayFrame>;

/** The limit on a mask's short side, in pixels. Silhouettes are later scaled to a height of 64. */
export const MAX_MASK_SHORT_SIDE = 360;

export function computeMaskSize(frame: Size): Size {
  return scaleToShortSide(frame, Math.min(MAX_MASK_SHORT_SIDE, frame.width, frame.height));
}

/** Wraps a PP-HumanSeg model. Its input is stretched RGB in [−1, 1]; its output channels are background and person. */
export function createHumanSegmenter(model: ThirdPartyModel): Segmenter {
  const network = toImageModel(model, {
    description: "a segmentation model like PP-HumanSeg, whose output is [1, 2, height, width]",
    defaultInputSize: { width: 192, height: 192 },
    isExpectedOutput: (shape) => shape.length === 4 && shape[1] === 2,
  });
  return async (frame) => {
    const planes = new Float32Array(3 * computeArea(network));
    for (const [channel, plane] of toRgbPlanes(frame, network).entries()) planes.set(plane, channel * plane.length);
    const { shape, data } = await network.run(planes.map((intensity) => intensity / 127.5 - 1));
    const [, , height, width] = shape;
    // The soft mask is upsampled before it is thresholded, which keeps the contour smooth.
    const softMask = data.slice(width * height).map((personScore, i) => 127.5 * (1 + Math.tanh(personScore - data[i])));
    const maskSize = computeMaskSize(frame);
    return binarizeFrame({
      ...maskSize,
      data: resizePlane({ width, height, data: softMask }, maskSize, bicubicFilter),
    });
  };
}
