// Infers subjects from file names. Clips in different name-based groups can still show one subject, such as
// "ann/monday" and "ann/friday", or "ann 2" and "Ann".

import { basename, posix } from "node:path";
import type { ActionSample } from "./dataset.js";

/** Fewer distinct names than this more likely denote cameras or views than subjects. */
const MIN_SUBJECT_COUNT = 3;

const normalizeGroup = ({ group }: ActionSample): string => group.normalize().toLowerCase();

/**
 * The heuristics that extract a subject name from a clip's group: its directory, or its name without a take number.
 * A take number has at most two digits, unlike a camera's file counter.
 */
const SUBJECT_NAME_HEURISTICS = [
  (sample: ActionSample): string => posix.dirname(normalizeGroup(sample)),
  (sample: ActionSample): string => normalizeGroup(sample).replace(/[ _-]\(?\d\d?\)?$/, ""),
];

/** Returns one grouping of `samples` by subject name for each heuristic that finds at least two names. */
function listCandidateGroupings(samples: readonly ActionSample[]): ActionSample[][][] {
  const samplesGroupedByFileName = samples.filter(({ path, group }) => basename(path).startsWith(basename(group)));
  return SUBJECT_NAME_HEURISTICS.map((getSubjectName) => {
    const samplesWithSubject = samplesGroupedByFileName.filter(
      (sample) => ![".", sample.label.toLowerCase()].includes(posix.basename(getSubjectName(sample))),
    );
    return [...Map.groupBy(samplesWithSubject, getSubjectName).values()];
  }).filter(({ length }) => length > 1);
}

/** Returns the group that an automatic split keeps together, and that a confidence interval resamples as one unit. */
export function getSubjectGroup(sample: ActionSample & { readonly person?: string }): string {
  return sample.person ?? sample.group;
}

/**
 * Sets `person` on the clips whose names suggest one subject, to the first of their groups in sort order. A name counts
 * as a subject only if it occurs in several classes.
 */
export function inferSubjectGroups(samples: readonly ActionSample[]): ActionSample[] {
  const hasSeveralClasses = (clips: ActionSample[]): boolean => clips.some(({ label }) => label !== clips[0].label);
  const groupings = listCandidateGroupings(samples).map((grouping) => grouping.filter(hasSeveralClasses));
  const subjectBySample = new Map<ActionSample, string>();
  for (const clips of groupings.find(({ length }) => length >= MIN_SUBJECT_COUNT) ?? []) {
    const [subject] = clips.map(({ group }) => group).sort();
    for (const clip of clips) subjectBySample.set(clip, subject);
  }
  return samples.map((sample) => ({ ...sample, person: subjectBySample.get(sample) }));
}

/** Describes each pair of a holdout group and a training group whose file names suggest the same subject. */
export function findSuspectedSubjectLeaks(
  holdoutSamples: readonly ActionSample[],
  trainingSamples: readonly ActionSample[],
): string[] {
  const holdout = new Set(holdoutSamples);
  const pairs = listCandidateGroupings([...holdoutSamples, ...trainingSamples])
    .flat()
    .flatMap((clips) => {
      const holdoutClip = clips.find((clip) => holdout.has(clip));
      const trainingClip = clips.find((clip) => !holdout.has(clip));
      return holdoutClip && trainingClip ? `"${holdoutClip.group}" and "${trainingClip.group}"` : [];
    });
  return [...new Set(pairs)];
}
