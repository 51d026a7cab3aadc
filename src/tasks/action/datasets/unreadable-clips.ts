import { stat } from "node:fs/promises";
import { rethrowAsUserError, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { Random } from "../../../core/random.js";
import { validateFiles } from "../../../data/unreadable-files.js";
import { createUnreadableVideoError } from "../../../media/ffmpeg.js";
import { isVideoPath } from "../../../media/video-probe.js";
import { formatVideoSource, type VideoSource } from "../../../media/video-source.js";
import { ensureFfmpeg } from "../../../platform/install/ffmpeg.js";
import type { ActionRecipe } from "../recipes.js";
import type { ActionEvalSplit, ActionSample } from "./dataset.js";

/** Decodes a clip, and rejects if it is unreadable. */
type ClipReader<Clip> = (clip: Clip) => Promise<unknown>;

interface ClipValidationOptions<Clip> {
  /** Clips that are dropped if they are unreadable and `skipUnreadable` is set. */
  readonly skippableClips?: readonly Clip[];
  /** Clips that must all be readable. */
  readonly requiredClips?: readonly Clip[];
  readonly skipUnreadable: boolean;
  readonly unreadableFileHint?: string;
}

/** Installs ffmpeg if any of `sources` is a video file. Frame directories do not need it. */
export async function ensureVideoDecoder(sources: readonly VideoSource[], notify: JobEventListener): Promise<void> {
  if (sources.some(({ path }) => isVideoPath(path))) await ensureFfmpeg(notify);
}

/** Calls `readClip` on every clip and reports all failures together. Returns the readable `skippableClips`. */
export async function filterUnreadableClips<Clip extends VideoSource>(
  { skippableClips = [], requiredClips = [], skipUnreadable, unreadableFileHint }: ClipValidationOptions<Clip>,
  readClip: ClipReader<Clip>,
  notify: JobEventListener,
): Promise<Clip[]> {
  const clips = [...skippableClips, ...requiredClips];
  await ensureVideoDecoder(clips, notify);
  const clipsByName = new Map(clips.map((clip) => [formatVideoSource(clip), clip]));
  const skippedNames = await validateFiles(
    {
      fileKind: "clips",
      trainingFiles: skippableClips.map(formatVideoSource),
      evaluationFiles: requiredClips.map(formatVideoSource),
      skipUnreadable,
      unreadableFileHint,
    },
    (name) => readClip(clipsByName.get(name) as Clip),
    notify,
  );
  return skippableClips.filter((clip) => !skippedNames.has(formatVideoSource(clip)));
}

/** Returns `split` without its unreadable clips. An unreadable clip is an error if `requireAll` or not `skipUnreadable`. */
export async function validateEvalSplitClips(
  split: ActionEvalSplit,
  { requireAll, skipUnreadable }: { readonly requireAll: boolean; readonly skipUnreadable: boolean },
  readClip: ClipReader<ActionSample>,
  notify: JobEventListener,
): Promise<ActionEvalSplit> {
  if (requireAll) {
    await filterUnreadableClips({ requiredClips: split.samples, skipUnreadable }, readClip, notify);
    return split;
  }
  const samples = await filterUnreadableClips({ skippableClips: split.samples, skipUnreadable }, readClip, notify);
  return { ...split, samples };
}

/** Throws if the clip's path is missing or is an empty file. The clip is not decoded. */
export async function assertClipExists({ path }: ActionSample): Promise<void> {
  const stats = await stat(path).catch(rethrowAsUserError);
  if (stats.isFile() && stats.size === 0) throw createUnreadableVideoError(path, "the file is empty");
}

const MAX_FALLBACK_ATTEMPTS = 20;

/**
 * Validates clips when training first needs them, because decoding a dataset as large as Kinetics in advance takes
 * about a day. `readClip` must be cheap when it is called again for the same clip.
 */
export class LazyClipValidator {
  readonly #reportedClips = new Set<string>();
  readonly #validatedSplits = new Map<ActionEvalSplit, ActionEvalSplit>();

  constructor(
    private readonly trainingSamples: readonly ActionSample[],
    private readonly recipe: ActionRecipe,
    private readonly readClip: ClipReader<ActionSample>,
    private readonly notify: JobEventListener,
  ) {}

  /**
   * Returns `sample` if it is readable, and otherwise a fallback sample. The fallback depends only on the seed, `step`
   * and `sampleIndex` (the index in the global batch), so a resumed run selects the same one.
   */
  async resolveReadableSample(
    sample: ActionSample,
    step: number,
    sampleIndex: number,
    attempt = 0,
  ): Promise<ActionSample> {
    try {
      await this.readClip(sample);
      return sample;
    } catch (error) {
      if (!(error instanceof UserError) || attempt === MAX_FALLBACK_ATTEMPTS) throw error;
      if (!this.recipe.skipUnreadable) {
        throw new UserError(`${error.message} Fix the file and resume, or resume with --skip-unreadable.`);
      }
      const name = formatVideoSource(sample);
      if (!this.#reportedClips.has(name)) {
        this.notify(createNoteEvent(`Using fallback clips in place of an unreadable clip: ${error.message}`));
      }
      this.#reportedClips.add(name);
      // The string "stand-in" seeds the random stream, so changing it would change the batches of saved runs.
      const random = new Random(this.recipe.seed, "stand-in", step, sampleIndex, attempt);
      const fallback = this.trainingSamples[random.integer(this.trainingSamples.length)];
      return this.resolveReadableSample(fallback, step, sampleIndex, attempt + 1);
    }
  }

  /** Reports all unreadable clips of `split`, once. The dataset's own validation and test splits may not omit any. */
  async validateSplit(split: ActionEvalSplit): Promise<ActionEvalSplit> {
    const cachedSplit = this.#validatedSplits.get(split);
    if (cachedSplit) return cachedSplit;
    const requireAll = split.name === "validation" || split.name === "test";
    const { skipUnreadable } = this.recipe;
    const validatedSplit = await validateEvalSplitClips(
      split,
      { requireAll, skipUnreadable },
      this.readClip,
      this.notify,
    );
    this.#validatedSplits.set(split, validatedSplit);
    return validatedSplit;
  }
}
