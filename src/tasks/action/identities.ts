import { statSync } from "node:fs";
import { basename } from "node:path";
import type { ClipInput } from "../../core/card.js";
import type { JobEventListener } from "../../core/events.js";
import type { PerceptualHash } from "../../data/perceptual-hash.js";
import type { SampleIdentity } from "../../data/sample-identity.js";
import { findUnreadableFiles } from "../../data/unreadable-files.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { formatVideoSource } from "../../media/video-source.js";
import type { ActionSample } from "./datasets/dataset.js";
import { ensureVideoDecoder } from "./datasets/unreadable-clips.js";
import type { ClipLoader } from "./loader.js";

/** Returns undefined for a directory of frames and for a missing file. */
function findFileSize(path: string): number | undefined {
  const stats = statSync(path, { throwIfNoEntry: false });
  return stats?.isFile() ? stats.size : undefined;
}

export type ClipIdentifier = (sample: ActionSample) => SampleIdentity;

/**
 * Decodes and hashes `samples`, and ignores the unreadable ones. The result also identifies any other clip, by its
 * group and by its file's name and size.
 */
export async function identifyClips(
  samples: readonly ActionSample[],
  loader: ClipLoader,
  input: ClipInput,
  notify: JobEventListener,
): Promise<ClipIdentifier> {
  await ensureVideoDecoder(samples, notify);
  const samplesByName = new Map(samples.map((sample) => [formatVideoSource(sample), sample]));
  const hashes = new Map<string, PerceptualHash | undefined>();
  const hashClip = async (name: string): Promise<unknown> =>
    hashes.set(name, await loader.computeHash(samplesByName.get(name) as ActionSample, input));
  await findUnreadableFiles([...samplesByName.keys()], hashClip, notify);

  const identities = new Map<ActionSample, SampleIdentity>();
  return (sample) =>
    identities.getOrInsertComputed(sample, ({ path, start, label, group }) => {
      const size = findFileSize(path);
      const digest = size ? fingerprint([JSON.stringify([basename(path), start, label, size])]) : undefined;
      return { source: group, digest, sampleHash: hashes.get(formatVideoSource(sample)) };
    });
}
