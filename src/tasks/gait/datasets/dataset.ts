import type { GaitCard } from "../../../core/card.js";

/** The label of a gait sequence, with OpenGait's three fields. A field that the layout does not provide is "". */
export interface SequenceLabel {
  /** The subject ID. */
  readonly person: string;
  /** The walking condition, such as "nm-01", or the sequence number. */
  readonly condition: string;
  /** The camera ID or the view angle. */
  readonly view: string;
}

export interface GaitSequence extends SequenceLabel {
  /** A directory of frame images or .pkl files, or a single .pkl file. */
  readonly path: string;
}

export interface GaitDataset {
  /** The name of the detected directory layout, for log messages. */
  readonly layout: string;
  /** The sequences, in natural order of `person`, `condition` and `view`. */
  readonly walks: readonly GaitSequence[];
}

/** The test sequences of each role, named "person-condition-view". An absent list is all that the other omits. */
export interface SequenceLists {
  readonly probes?: readonly string[];
  readonly gallery?: readonly string[];
}

/** The subject IDs of each split, as in OpenGait's partition files. */
export interface Partition extends SequenceLists {
  readonly train: readonly string[];
  readonly validation: readonly string[];
  readonly test: readonly string[];
}

/** A model's input channels: the silhouette only, or the limb map, the joint map and the silhouette. */
export type Modality = GaitCard["input"]["modality"];

export function listSubjectIds(sequences: readonly GaitSequence[]): string[] {
  return [...new Set(sequences.map(({ person }) => person))];
}

export function filterSequencesBySubject(
  subjectIds: readonly string[],
  sequences: readonly GaitSequence[],
): GaitSequence[] {
  const selectedIds = new Set(subjectIds);
  return sequences.filter(({ person }) => selectedIds.has(person));
}
