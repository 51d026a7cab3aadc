import type { GaitCard } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { binarizeFrame, type Pixels } from "../../core/image.js";
import { type NdArray, stackArrays } from "../../core/ndarray.js";
import { MAX_MASK_SHORT_SIDE, type Segmenter } from "../detection/segmenter.js";
import { LoadedModel } from "../loaded-model.js";
import {
  type Clip,
  type ClipOptions,
  fetchFile,
  getSourceName,
  type Images,
  isFileSource,
  iterateUntilAborted,
  type Platform,
} from "../platform.js";
import type { FileSource } from "../session.js";
import { extractGaitSequence, GAIT_FRAME_RATE, MAX_SEQUENCE_FRAMES } from "./extraction.js";
import { toPartVectors } from "./gallery.js";
import { type Embedding, Gallery } from "./memory-gallery.js";
import {
  alignSilhouette,
  cropSilhouetteSides,
  isLikelySilhouette,
  isLossyImagePath,
  stackSilhouettes,
} from "./silhouettes.js";

export interface EmbedOptions extends ClipOptions {
  /** Whether the images are video frames from a static camera, at 25 fps, instead of silhouettes. A video file always is. */
  readonly footage?: boolean;
  /** Segments the person in each video frame, which allows a moving camera. It implies `footage`. */
  readonly segmenter?: Segmenter;
}

/** Detects a lossy format by the file extension, or by the JPEG signature if the image is in memory. */
async function isLossyImage(image: unknown): Promise<boolean> {
  if (!isFileSource(image)) return false;
  if (isLossyImagePath(getSourceName(image))) return true;
  if (typeof image === "string" || image instanceof URL) return false;
  const [firstByte, secondByte] = (await fetchFile(image)).bytes;
  return firstByte === 0xff && secondByte === 0xd8;
}

async function alignSilhouetteImages<Image>(
  images: Images<Image>,
  platform: Platform<Image>,
  height: number,
): Promise<NdArray<Uint8Array>> {
  const silhouettes: Uint8Array[] = [];
  let silhouetteVoteBalance = 0;
  for await (const image of images) {
    const frame = await platform.decodeMask(image);
    silhouetteVoteBalance += isLikelySilhouette(frame) ? 1 : -1;
    const silhouette = alignSilhouette((await isLossyImage(image)) ? binarizeFrame(frame) : frame, height);
    if (silhouette) silhouettes.push(silhouette);
    if (silhouettes.length === MAX_SEQUENCE_FRAMES) break;
  }
  if (silhouetteVoteBalance < 0) {
    throw new UserError(
      "The images are not silhouettes (a white person on black). Use a video file, or segment the frames first.",
    );
  }
  if (silhouettes.length > 0) return stackSilhouettes(silhouettes);
  throw new UserError("Every frame of the sequence is blank. Silhouettes must be white on black.");
}

async function* decodeImages<Image>(images: Images<Image>, platform: Platform<Image>): AsyncGenerator<Pixels> {
  for await (const image of images) yield platform.decodeImage(image);
}

/** Returns the aligned silhouettes of `sequence` as uint8 [T, height, height, 1], without blank frames. */
async function loadAlignedSequence<Image>(
  sequence: Clip<Image>,
  { footage, segmenter, signal, onProgress }: EmbedOptions,
  platform: Platform<Image>,
  height: number,
): Promise<NdArray<Uint8Array>> {
  if (isFileSource(sequence)) {
    const frames = platform.decodeVideo(sequence, {
      frameRate: GAIT_FRAME_RATE,
      shortSide: MAX_MASK_SHORT_SIDE,
      onProgress,
    });
    return (await extractGaitSequence(iterateUntilAborted(signal, frames), getSourceName(sequence), segmenter, height))
      .silhouettes;
  }
  const images = iterateUntilAborted(signal, sequence);
  if (!footage && !segmenter) return alignSilhouetteImages(images, platform, height);
  return (await extractGaitSequence(decodeImages(images, platform), "The input frames", segmenter, height)).silhouettes;
}

export class GaitModel<Image> extends LoadedModel<GaitCard, Image> {
  /** Computes the embedding of one gait sequence, from white-on-black silhouettes or from video. */
  async embed(sequence: Clip<Image>, options: EmbedOptions = {}): Promise<Embedding> {
    const silhouettes = await loadAlignedSequence(sequence, options, this.platform, this.card.input.height);
    const { data, shape } = await this.predictor.run(stackArrays([cropSilhouetteSides(silhouettes)]));
    return toPartVectors(data, shape[2]);
  }

  /** Creates an empty gallery, or loads a gallery `file` that `lissom enroll` or `Gallery.toBytes` wrote. */
  async gallery(file?: FileSource): Promise<Gallery> {
    const { fingerprint, outputShape } = this.predictor;
    const owner = { fingerprint, parts: Number(outputShape[2]) };
    const gallery = new Gallery(owner, this.card.threshold?.distance, this.platform.readSource);
    if (file !== undefined) await gallery.merge(file);
    return gallery;
  }
}
