import type { ClipInput } from "../../core/card.js";
import { assertFiniteTime } from "../../core/errors.js";
import { getClipSpan } from "./clips.js";

/** A frame and its timestamp, for a source such as a camera, whose frame rate varies. */
export interface TimedImage<Image> {
  readonly image: Image;
  readonly seconds: number;
}

function isTimedImage<Image>(item: Image | TimedImage<Image>): item is TimedImage<Image> {
  return typeof item === "object" && item !== null && "image" in item;
}

/** Converts one stream of images to a model's frame rate, by dropping or repeating them. */
export class FrameResampler {
  /** The timestamp of the latest output frame, minus its time as counted from the first at the model's frame rate. */
  offsetSeconds = 0;
  #inputCount = 0;
  #outputCount = 0;
  #previousSeconds = -Infinity;

  /** `inputFrameRate` applies to images without a timestamp. */
  constructor(
    private readonly modelInput: Pick<ClipInput, "frames" | "stride" | "frameRate">,
    private readonly inputFrameRate: number,
  ) {}

  /** Returns the image of the stream's next `item`, and the number of output frames that it fills, which may be 0. */
  next<Image>(item: Image | TimedImage<Image>): { image: Image; repeatCount: number } {
    const totalCount = isTimedImage(item)
      ? this.#countFramesUntil(item.seconds)
      : Math.ceil((++this.#inputCount * this.modelInput.frameRate) / this.inputFrameRate);
    const repeatCount = totalCount - this.#outputCount;
    this.#outputCount = totalCount;
    return { image: isTimedImage(item) ? item.image : item, repeatCount };
  }

  /** A backward seek, or a gap longer than one window, is skipped, so that the work for one image is bounded. */
  #countFramesUntil(seconds: number): number {
    assertFiniteTime(seconds);
    const { frameRate } = this.modelInput;
    const gapFrameCount = (seconds - this.#previousSeconds) * frameRate;
    if (gapFrameCount < 0 || gapFrameCount > getClipSpan(this.modelInput)) {
      this.offsetSeconds = seconds - this.#outputCount / frameRate;
    }
    this.#previousSeconds = seconds;
    return Math.round((seconds - this.offsetSeconds) * frameRate) + 1;
  }
}
