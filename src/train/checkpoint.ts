import { existsSync, readFileSync } from "node:fs";
import { rename } from "node:fs/promises";
import { isAbsolute } from "node:path";
import { stringify as stringifyYaml } from "yaml";
import * as z from "zod";
import { addKeyPrefix, extractByKeyPrefix, mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { NewerFormatError } from "../core/file-metadata.js";
import type { Metrics } from "../core/metrics.js";
import { fingerprint, fingerprintWeights } from "../formats/fingerprint.js";
import { VersionedFileFormat } from "../formats/safetensors.js";
import type { NamedArrays } from "../graph/weights.js";
import { fingerprintModel, type TeacherModel } from "../models/model-file.js";
import { isOnnxPath } from "../runtime/onnx-file.js";
import type { DataModule } from "./data-module.js";
import type { ResolvedRecipe } from "./recipe.js";
import type { RunFiles } from "./run-directory.js";

/** Digests of the inputs that must not change while a run is resumed, by the names that error messages use. */
export type RunFingerprints = Record<string, string>;

export const UNLABELLED_DATA_KEY = "unlabelled data";

/** Replaces an absolute path with its file's text, or with a digest for an ONNX file, which can be large. */
function inlineFileContents(value: unknown): unknown {
  if (typeof value !== "string" || !isAbsolute(value)) return value;
  return isOnnxPath(value) ? fingerprint([readFileSync(value)]) : readFileSync(value, "utf8");
}

/** The fingerprints cover file contents and not paths, so the input files and the run directory may be moved. */
export function computeRunFingerprints(
  dataModule: DataModule,
  recipe: ResolvedRecipe,
  teachers: readonly TeacherModel[],
): RunFingerprints {
  const {
    data,
    unlabelled,
    teacher,
    init,
    device,
    partition,
    poseModel,
    readFirst,
    groupNamesakes,
    splitVersion,
    legacyFiles,
    strictAnnotations,
    legacyConventions,
    ...fixedConfig
  } = recipe;
  // A run that validates its clips lazily may be resumed with --skip-unreadable after it reaches a corrupt one.
  if (readFirst === false) fixedConfig.skipUnreadable = false;
  const fingerprints = {
    recipe: fingerprint([stringifyYaml(mapValues(fixedConfig, inlineFileContents), { sortMapEntries: true })]),
    data: dataModule.fingerprint,
    teacher: fingerprint(teachers.map(fingerprintModel)),
  };
  const { unlabelledFingerprint } = dataModule;
  return unlabelled && unlabelledFingerprint
    ? { ...fingerprints, [UNLABELLED_DATA_KEY]: unlabelledFingerprint }
    : fingerprints;
}

/** The weights with the best primary metric on the validation split so far. */
export interface BestWeights {
  readonly step: number;
  readonly metrics: Metrics;
  readonly weights: NamedArrays;
}

const headerSchema = z.object({
  step: z.int(),
  /** The byte length of the log at this step. Resuming truncates the log to it. */
  logBytes: z.int(),
  /** True if the checkpoint precedes this step's validation, which resuming then runs. */
  isValidationDue: z.boolean().optional(),
  /** The stored name of `RunFingerprints`. */
  pins: z.record(z.string(), z.string()),
  best: z.object({ step: z.int(), metrics: z.record(z.string(), z.number()) }).optional(),
});
type CheckpointHeader = z.infer<typeof headerSchema>;

export interface Checkpoint extends CheckpointHeader {
  /** A host copy of `Student.stateDict()`. */
  readonly state: NamedArrays;
  readonly best?: BestWeights;
}

/** `digest` detects corruption that leaves the file well-formed. Some released checkpoints have none. */
const CHECKPOINT_FORMAT = new VersionedFileFormat("checkpoint", headerSchema.extend({ digest: z.string().optional() }));

function computeDigest({ step, logBytes, best }: CheckpointHeader, tensors: NamedArrays): string {
  return fingerprint([JSON.stringify([step, logBytes, best?.step, best?.metrics]), fingerprintWeights(tensors)]);
}

/** Keeps the preceding checkpoint as a fallback, and renames nothing until the new file is complete on disk. */
export async function writeCheckpoint(files: RunFiles, { state, best, ...headerFields }: Checkpoint): Promise<void> {
  const tensors = { ...addKeyPrefix("state/", state), ...addKeyPrefix("best/", best?.weights ?? {}) };
  const header = { ...headerFields, best: best && { step: best.step, metrics: best.metrics } };
  const temporaryPath = `${files.checkpoint}.next`;
  await CHECKPOINT_FORMAT.write(temporaryPath, { ...header, digest: computeDigest(header, tensors) }, tensors);
  if (existsSync(files.checkpoint)) await rename(files.checkpoint, files.previousCheckpoint);
  await rename(temporaryPath, files.checkpoint);
}

async function readCheckpointFile(path: string): Promise<Checkpoint | undefined> {
  if (!existsSync(path)) return undefined;
  const file = await CHECKPOINT_FORMAT.read(path);
  if (!file) throw new UserError(`${path}: not a lissom checkpoint.`);
  const { header, tensors } = file;
  const { best, digest, ...headerFields } = header;
  if (digest && digest !== computeDigest(header, tensors)) {
    throw new UserError(`${path}: the checkpoint is corrupt: its contents do not match its digest.`);
  }
  return {
    ...headerFields,
    state: extractByKeyPrefix("state/", tensors),
    best: best && { ...best, weights: extractByKeyPrefix("best/", tensors) },
  };
}

/** Returns the latest valid checkpoint, or undefined if the run stopped before its first. */
export async function readCheckpoint(files: RunFiles, notify: JobEventListener): Promise<Checkpoint | undefined> {
  if (!existsSync(files.checkpoint)) return readCheckpointFile(files.previousCheckpoint);
  try {
    return await readCheckpointFile(files.checkpoint);
  } catch (error) {
    if (!(error instanceof UserError) || error instanceof NewerFormatError) throw error;
    const previous = await readCheckpointFile(files.previousCheckpoint).catch(() => undefined);
    if (!previous) {
      throw new UserError(
        `${error.message} There is no valid previous checkpoint. Restore a backup, or remove the checkpoints and resume from step 0.`,
      );
    }
    // Otherwise the next `writeCheckpoint` would rotate the corrupt file over the valid one.
    const corruptPath = `${files.checkpoint}.damaged`;
    await rename(files.checkpoint, corruptPath);
    notify(
      createNoteEvent(
        `${files.checkpoint} is corrupt, and was renamed to ${corruptPath}. Resuming from the previous checkpoint, at step ${previous.step}.`,
      ),
    );
    return previous;
  }
}
