// Writes a prelabelled dataset in the layout of CVAT's "COCO Keypoints 1.0" export, so that an export can replace it.

import { existsSync } from "node:fs";
import { mkdir, mkdtempDisposable, readdir, rename } from "node:fs/promises";
import { join } from "node:path";
import { UserError } from "../../../core/errors.js";
import type { JobEventListener } from "../../../core/events.js";
import { rethrowWithPath, writeAtomically } from "../../../formats/files.js";
import { writeImage } from "../../../media/images.js";
import type { Skeleton } from "../../../runtime/pose/skeleton.js";
import { createCocoDataset, createCvatLabels } from "./annotations.js";
import { type Candidate, readSampledFrames } from "./candidates.js";

/** The paths within the output directory. The dataset readers do not search `cvat`. */
export const PRELABEL_PATHS = {
  images: "images/default",
  annotations: "annotations/person_keypoints_default.json",
  cvatLabels: "cvat/labels.json",
} as const;

/** There is no option to overwrite, because an existing directory may hold corrected labels. Hidden files are ignored. */
export async function assertOutputDirectoryEmpty(directory: string): Promise<void> {
  const names = existsSync(directory) ? await readdir(directory).catch(rethrowWithPath(directory)) : [];
  if (names.every((name) => name.startsWith("."))) return;
  throw new UserError(`${directory} is not empty, and prelabel never replaces files. Pass a new directory as --out.`);
}

/** Decodes the inputs of `frames` again, each only up to its last selected frame. */
async function writeFrameImages(
  directory: string,
  frames: readonly Candidate[],
  fileNames: readonly string[],
  frameStep: number,
  notify: JobEventListener,
): Promise<void> {
  let done = 0;
  for (const [input, entries] of Map.groupBy(frames.entries(), ([, frame]) => frame.input)) {
    const pendingNames = new Map(entries.map(([index, { frame }]) => [frame, fileNames[index]]));
    for await (const { frame, image } of readSampledFrames(input, frameStep)) {
      const fileName = pendingNames.get(frame);
      if (fileName === undefined) continue;
      await writeImage(join(directory, fileName), image);
      notify({ type: "progress", label: "Writing", done: ++done, total: frames.length });
      pendingNames.delete(frame);
      if (pendingNames.size === 0) break;
    }
    if (pendingNames.size > 0) throw new UserError(`${input} changed while it was read. Run the command again.`);
  }
}

/** Writes to a hidden subdirectory first, so that a failed or killed job leaves no partial dataset. */
export async function writePrelabelledDataset(
  directory: string,
  dataset: { frames: readonly Candidate[]; fileNames: readonly string[]; skeleton: Skeleton; frameStep: number },
  notify: JobEventListener,
): Promise<void> {
  const { frames, fileNames, skeleton, frameStep } = dataset;
  await mkdir(directory, { recursive: true }).catch(rethrowWithPath(directory));
  await using staging = await mkdtempDisposable(join(directory, ".partial-")).catch(rethrowWithPath(directory));
  await writeFrameImages(join(staging.path, PRELABEL_PATHS.images), frames, fileNames, frameStep, notify);
  const annotations = JSON.stringify(createCocoDataset(frames, fileNames, skeleton));
  await writeAtomically(join(staging.path, PRELABEL_PATHS.annotations), [annotations]);
  const cvatLabels = JSON.stringify(createCvatLabels(frames, skeleton), null, 2);
  await writeAtomically(join(staging.path, PRELABEL_PATHS.cvatLabels), [cvatLabels]);
  await assertOutputDirectoryEmpty(directory);
  for (const name of await readdir(staging.path)) await rename(join(staging.path, name), join(directory, name));
}
