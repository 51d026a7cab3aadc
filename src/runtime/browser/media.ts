import { UserError } from "../../core/errors.js";
import type { Size } from "../../core/geometry.js";
import type { GrayFrame, Pixels } from "../../core/image.js";
import { fetchFile, getSourceName, isFileSource, type RawImage, toGrayFrame, toRgbPixels } from "../platform.js";
import type { FileSource } from "../session.js";

type Drawable = Exclude<CanvasImageSource, SVGImageElement>;
export type Image = FileSource | RawImage | Drawable;

/** The canvas that `readPixels` reuses while the image size is unchanged. */
let context: OffscreenCanvasRenderingContext2D | undefined;
/** The buffer that `copyFramePixels` reuses, unless a concurrent call has it. */
let spareBuffer: Uint8Array | undefined;

const RGBX_COPY_OPTIONS = { format: "RGBX" } as const;

/** Creates a canvas context whose pixels stay in CPU memory, for fast readback. */
export function createReadableContext({ width, height }: Size): OffscreenCanvasRenderingContext2D {
  const canvas = new OffscreenCanvas(width, height);
  return canvas.getContext("2d", { willReadFrequently: true }) as OffscreenCanvasRenderingContext2D;
}

function getIntrinsicSize(image: Drawable): Size {
  if ("videoWidth" in image) return { width: image.videoWidth, height: image.videoHeight };
  if ("naturalWidth" in image) return { width: image.naturalWidth, height: image.naturalHeight };
  return "displayWidth" in image ? { width: image.displayWidth, height: image.displayHeight } : image;
}

function readPixels(image: Drawable): Pixels {
  const { width, height } = getIntrinsicSize(image);
  if (!(width * height > 0)) throw new UserError("The image or video has no pixels. Wait until it has loaded.");
  if (context?.canvas.width !== width || context.canvas.height !== height) {
    context = createReadableContext({ width, height });
    context.globalCompositeOperation = "copy";
  }
  context.drawImage(image, 0, 0, width, height);
  return toRgbPixels(context.getImageData(0, 0, width, height));
}

/** Whether `copyTo` gives the frame as it is displayed. It applies no rotation or scaling, and may ignore `format`. */
function canCopyFrame(frame: VideoFrame & { rotation?: number; flip?: boolean }): boolean {
  const { format, visibleRect, displayWidth: width, displayHeight: height, rotation, flip } = frame;
  if (format !== "I420" && format !== "NV12") return false;
  if (rotation || flip || visibleRect?.width !== width || visibleRect.height !== height) return false;
  return frame.allocationSize(RGBX_COPY_OPTIONS) === 4 * width * height;
}

/** Takes a third of the time of drawing the frame and reading the canvas. */
async function copyFramePixels(frame: VideoFrame): Promise<Pixels> {
  const { width, height } = getIntrinsicSize(frame);
  const data = spareBuffer?.length === 4 * width * height ? spareBuffer : new Uint8Array(4 * width * height);
  spareBuffer = undefined;
  await frame.copyTo(data, RGBX_COPY_OPTIONS);
  spareBuffer = data;
  return toRgbPixels({ width, height, data });
}

export async function toBlob(source: FileSource): Promise<Blob> {
  return source instanceof Blob ? source : new Blob([(await fetchFile(source)).bytes as BlobPart]);
}

export async function decodeImage(image: Image): Promise<Pixels> {
  if ("VideoFrame" in globalThis && image instanceof VideoFrame && canCopyFrame(image)) return copyFramePixels(image);
  if (!isFileSource(image)) return "data" in image ? toRgbPixels(image) : readPixels(image);
  const bitmap = await createImageBitmap(await toBlob(image)).catch(() => {
    throw new UserError(`${getSourceName(image)}: this browser cannot read it as an image.`);
  });
  try {
    return readPixels(bitmap);
  } finally {
    bitmap.close();
  }
}

export const decodeMask = async (image: Image): Promise<GrayFrame> => toGrayFrame(await decodeImage(image));
