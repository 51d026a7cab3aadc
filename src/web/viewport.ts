import { compareNatural } from "../core/collections.js";
import type { Size } from "../core/geometry.js";
import { createReadableContext } from "../runtime/browser/media.js";
import { getElement } from "./dom.js";

/** The input that the viewport displays. `signal` is aborted when another input replaces it. */
export type InputSource = { readonly signal: AbortSignal } & (
  | { readonly kind: "images"; readonly files: readonly File[] }
  | { readonly kind: "video"; readonly file: File }
  | { readonly kind: "camera" }
);

interface FrameTime {
  readonly seconds: number;
  /** Whether a video file has played to its end. It can still be replayed. */
  readonly isLast: boolean;
}

const MAX_LISTED_FILES = 3;
/** A video that ends this much earlier than its header says is reported as truncated. */
const MAX_MISSING_SECONDS = 0.5;
const FORMAT_HINT = "Save it as JPEG, PNG, H.264 MP4 or WebM.";

export const viewport = getElement("#viewport");
export const image = getElement<HTMLImageElement>("#image");
export const video = getElement<HTMLVideoElement>("#video");
const placeholder = getElement("#placeholder");

let inputAbortController = new AbortController();

export function getVideoSize(): Size {
  return { width: video.videoWidth, height: video.videoHeight };
}

export function showMessage(text: string): void {
  getElement("#message").textContent = text;
}

/** Aborts the current input and shows only `visibleElement`. Returns the signal of the next input. */
export function resetViewport(visibleElement = placeholder): AbortSignal {
  inputAbortController.abort();
  inputAbortController = new AbortController();
  video.pause();
  video.srcObject = null;
  for (const element of [placeholder, image, video]) element.hidden = element !== visibleElement;
  showMessage("");
  return inputAbortController.signal;
}

export async function showCamera(): Promise<InputSource> {
  const stream = await navigator.mediaDevices
    .getUserMedia({ video: { width: 640, height: 480 } })
    .catch((error: Error) => {
      throw new Error(`The camera cannot be started: ${error.message}. You can still open a file.`);
    });
  const signal = resetViewport(video);
  const [track] = stream.getVideoTracks();
  signal.addEventListener("abort", () => track.stop());
  const onCameraEnded = (): void => {
    resetViewport();
    showMessage("The camera stopped: it was unplugged, or its permission was revoked. Start it again, or open a file.");
  };
  track.addEventListener("ended", onCameraEnded, { signal });
  Object.assign(video, { srcObject: stream, controls: false, className: "mirrored" });
  await video.play().catch((error: Error) => {
    if (!signal.aborted) throw error;
  });
  return { kind: "camera", signal };
}

/** Resolves to whether the video's first frame can be decoded. */
function waitForFirstFrame(signal: AbortSignal): Promise<boolean> {
  return new Promise((resolve) => {
    video.addEventListener("loadeddata", () => resolve(video.videoWidth > 0), { signal });
    video.addEventListener("error", () => resolve(false), { signal });
  });
}

function reportPlaybackFailures({ name }: File, signal: AbortSignal): void {
  const declaredSeconds = video.duration;
  const showFailure = (): void =>
    showMessage(`${name}: playback failed after ${video.currentTime.toFixed(1)} s. The file is truncated or corrupt.`);
  // At the end of a truncated WebM file, a browser shortens the duration and raises no error.
  const isTruncated = (): boolean =>
    Number.isFinite(declaredSeconds) && video.currentTime < declaredSeconds - MAX_MISSING_SECONDS;
  video.addEventListener("error", showFailure, { signal });
  video.addEventListener("ended", () => isTruncated() && showFailure(), { signal });
}

function formatIgnoredFiles(files: readonly File[], reason: string): string {
  const names = files.slice(0, MAX_LISTED_FILES).map(({ name }) => name);
  const remainder = files.length > names.length ? ` and ${files.length - names.length} more` : "";
  return `Ignored ${names.join(", ")}${remainder}: ${reason}.`;
}

/** Image files are treated as the frames of one clip, in name order. Without any, the first video is shown, paused. */
export async function showFiles(selectedFiles: readonly File[]): Promise<InputSource> {
  const files = selectedFiles
    .filter(({ name }) => !name.startsWith("."))
    .sort((a, b) => compareNatural(a.name, b.name));
  const imageFiles = files.filter(({ type }) => type.startsWith("image/"));
  const hasImages = imageFiles.length > 0;
  const file = imageFiles[0] ?? files.find(({ type }) => type.startsWith("video/")) ?? files[0];
  if (!file) throw new Error("The selection contains no image or video. Subdirectories are not searched.");
  const element = hasImages ? image : video;
  const signal = resetViewport(element);
  const previousUrl = element.src;
  element.src = URL.createObjectURL(file);
  Object.assign(video, { controls: true, className: "" });
  URL.revokeObjectURL(previousUrl);
  const isDecoded = hasImages
    ? await image.decode().then(
        () => true,
        () => signal.aborted,
      )
    : await waitForFirstFrame(signal);
  if (!isDecoded) throw new Error(`${file.name}: this browser cannot decode it. ${FORMAT_HINT}`);

  const ignoredFiles = files.filter((other) => (hasImages ? !other.type.startsWith("image/") : other !== file));
  if (ignoredFiles.length > 0 && !signal.aborted) {
    showMessage(formatIgnoredFiles(ignoredFiles, "the page takes either one video or a set of images"));
  }
  if (hasImages) return { kind: "images", files: imageFiles, signal };
  reportPlaybackFailures(file, signal);
  return { kind: "video", file, signal };
}

/**
 * Yields the time of the displayed frame whenever it changes: a file's media time, or the time since a camera started.
 * Of the frames that arrive while the caller is busy, only the latest is yielded.
 */
export async function* iterateFrameTimes({ kind, signal }: InputSource): AsyncGenerator<FrameTime> {
  const startMs = performance.now();
  let latest: FrameTime | undefined = { seconds: kind === "camera" ? 0 : video.currentTime, isLast: false };
  let resume = (): void => {};
  function publishFrame(seconds: number): void {
    latest = { seconds, isLast: video.ended };
    resume();
  }
  const onFrame: VideoFrameRequestCallback = (_, { mediaTime }) => {
    if (signal.aborted) return;
    video.requestVideoFrameCallback(onFrame);
    publishFrame(kind === "camera" ? (performance.now() - startMs) / 1000 : mediaTime);
  };
  video.requestVideoFrameCallback(onFrame);
  video.addEventListener("ended", () => publishFrame(video.currentTime), { signal });
  signal.addEventListener("abort", () => resume());
  while (!signal.aborted) {
    const frameTime = latest;
    latest = undefined;
    if (frameTime) yield frameTime;
    else
      await new Promise<void>((resolve) => {
        resume = resolve;
      });
  }
}

/** Yields consecutive camera clips of `frameCount` frames. Frames are repeated or dropped to match `frameRate`. */
export async function* captureCameraClips(
  source: InputSource,
  { frameRate, frameCount, width, height }: Size & { frameRate: number; frameCount: number },
): AsyncGenerator<ImageData[]> {
  const context = createReadableContext({ width, height });
  context.imageSmoothingQuality = "high";
  let clip: ImageData[] = [];
  let clipStartMs = performance.now();
  for await (const _ of iterateFrameTimes(source)) {
    context.drawImage(video, 0, 0, width, height);
    const frame = context.getImageData(0, 0, width, height);
    const expectedLength = Math.min(frameCount, ((performance.now() - clipStartMs) * frameRate) / 1000);
    while (clip.length < expectedLength) clip.push(frame);
    if (clip.length < frameCount) continue;
    yield clip;
    clip = [];
    clipStartMs = performance.now();
  }
}
