import type { ActionCard } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { type Size, scaleToShortSide } from "../../core/geometry.js";
import { type Pixels, toRgbPlanes } from "../../core/image.js";
import { LoadedModel } from "../loaded-model.js";
import {
  type Clip,
  type ClipOptions,
  type Images,
  isFileSource,
  iterateUntilAborted,
  type Platform,
} from "../platform.js";
import type { ExportedModel } from "../session.js";
import { getClipSpan, getImageFrameRate, type StreamFrame } from "./clips.js";
import { generatePoses, type PoseSource } from "./keypoints.js";
import { FrameResampler, type TimedImage } from "./resampler.js";
import {
  type Activity,
  type ActivityWindow,
  iterateScoredWindows,
  type ScoredWindow,
  summarizeActivity,
  toActivityWindow,
} from "./timeline.js";

/** A video file, or a sequence of frames with or without timestamps. */
type ActionInput<Image> = Clip<Image | TimedImage<Image>>;

export interface ClassifyOptions extends ClipOptions {
  /** The frame rate of images without timestamps. The default is the model's, or 25 for keypoints. */
  readonly frameRate?: number;
  /** The seconds from one window's start to the next one's. The default is the duration of a window. */
  readonly interval?: number;
  /** The top probability below which a window is `unknown`. The default is the model's. */
  readonly threshold?: number;
}

function resizeFrame(frame: Pixels, size: Size): Pixels {
  if (frame.width === size.width && frame.height === size.height) return frame;
  const data = new Uint8Array(3 * size.width * size.height);
  for (const [channel, plane] of toRgbPlanes(frame, size).entries()) {
    for (let i = 0; i < plane.length; i++) data[3 * i + channel] = plane[i];
  }
  return { ...size, channels: 3, data };
}

export class ActionModel<Image> extends LoadedModel<ActionCard, Image> {
  /** A keypoint model requires `poseSource`. */
  constructor(
    predictor: ExportedModel<ActionCard>,
    platform: Platform<Image>,
    private readonly poseSource?: PoseSource,
  ) {
    super(predictor, platform);
  }

  /** Classifies a video of any length, both as a whole and for each window. */
  async classify(clip: ActionInput<Image>, options: ClassifyOptions = {}): Promise<Activity> {
    const threshold = this.#resolveThreshold(options);
    const windows: ScoredWindow[] = [];
    for await (const window of this.#iterateWindows(clip, options)) windows.push(window);
    if (windows.length === 0) throw new UserError("The clip has no frames.");
    return summarizeActivity([windows], this.card.classes, { threshold });
  }

  /** Yields the result for each window as soon as its frames have arrived. `clip` may be endless. */
  async *classifyWindows(clip: ActionInput<Image>, options: ClassifyOptions = {}): AsyncGenerator<ActivityWindow> {
    const threshold = this.#resolveThreshold(options);
    for await (const window of this.#iterateWindows(clip, options)) {
      yield toActivityWindow([window], this.card.classes, { threshold });
    }
  }

  #resolveThreshold({ threshold = this.card.threshold?.score ?? 0 }: ClassifyOptions): number {
    if (threshold >= 0 && threshold <= 1) return threshold;
    throw new UserError(`threshold must be a probability from 0 to 1, but is ${threshold}.`);
  }

  async *#iterateWindows(clip: ActionInput<Image>, options: ClassifyOptions): AsyncGenerator<ScoredWindow> {
    const { input } = this.card;
    const { frameRate = getImageFrameRate(input), interval = getClipSpan(input) / input.frameRate, signal } = options;
    for (const [name, value] of Object.entries({ frameRate, interval })) {
      if (!(value > 0)) throw new UserError(`${name} must be greater than 0, but is ${value}.`);
    }
    const resampler = new FrameResampler(input, frameRate);
    const frames = iterateUntilAborted(signal, this.#generateStreamFrames(clip, resampler, options));
    const hopFrameCount = Math.max(1, Math.round(interval * input.frameRate));
    for await (const { start, end, ...scores } of iterateScoredWindows(this.predictor, frames, hopFrameCount)) {
      yield { start: start + resampler.offsetSeconds, end: end + resampler.offsetSeconds, ...scores };
    }
  }

  async *#generateStreamFrames(
    clip: ActionInput<Image>,
    resampler: FrameResampler,
    { onProgress }: ClipOptions,
  ): AsyncGenerator<StreamFrame> {
    const { input } = this.card;
    const frames = isFileSource(clip)
      ? this.platform.decodeVideo(clip, { ...input, onProgress })
      : this.#resampleFrames(clip, resampler);
    if (input.stream === "keypoints") {
      const isLive = !isFileSource(clip) && !Array.isArray(clip);
      return yield* generatePoses(frames, this.poseSource as PoseSource, input, { isLive });
    }
    let size: Size | undefined;
    for await (const frame of frames) {
      size ??= scaleToShortSide(frame, input.shortSide);
      yield resizeFrame(frame, size);
    }
  }

  /** Yields `images` at the model's frame rate. Dropped frames are not decoded. */
  async *#resampleFrames(images: Images<Image | TimedImage<Image>>, resampler: FrameResampler): AsyncGenerator<Pixels> {
    for await (const item of images) {
      const { image, repeatCount } = resampler.next<Image>(item);
      if (repeatCount > 0) yield* Array<Pixels>(repeatCount).fill(await this.platform.decodeImage(image));
    }
  }
}
