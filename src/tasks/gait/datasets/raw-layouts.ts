// The directory layouts in which OU-MVLP, GREW and FreeGait are distributed. Each is mapped to the labels that
// OpenGait's rearrangement scripts give it, so that OpenGait's partition files apply.

import { compareNatural } from "../../../core/collections.js";
import type { GaitDataset, GaitSequence } from "./dataset.js";

export interface SequenceLocation {
  readonly path: string;
  /** The segments of `path` relative to the dataset root, without a .pkl extension. */
  readonly segments: readonly string[];
}

/** Labels all of `locations`, or returns undefined if they do not have the layout. */
type LayoutParser = (locations: readonly SequenceLocation[]) => GaitSequence[] | undefined;

const OUMVLP_DIRECTORY_PATTERN = /^Silhouette_(\d{3})-(\d\d)$/;

/** Silhouette_090-01/00001 is subject 00001, in condition 01 and view 090. */
const parseOumvlp: LayoutParser = (locations) => {
  const sequences = locations.flatMap(({ path, segments }) => {
    const [, view, condition] = OUMVLP_DIRECTORY_PATTERN.exec(segments[0] ?? "") ?? [];
    return view && segments.length === 2 ? { path, person: segments[1], condition, view } : [];
  });
  return sequences.length === locations.length ? sequences : undefined;
};

/** The directory in which OpenGait's GREW layout has the probes whose subjects are secret. */
const GREW_PROBE_DIRECTORY = "probe";
const GREW_PATH_PATTERN = /^(train\/\d{5}\/[^/]+|test\/gallery\/\d{5}\/[^/]+|test\/probe\/[^/]+|distractor\/.+)$/;

/** Training and test subjects have the same numbers. A test subject's sequences get the conditions 01 and 02. */
const parseGrew: LayoutParser = (locations) => {
  const galleryLocations = locations.filter(({ segments }) => segments[1] === "gallery");
  if (galleryLocations.length === 0 || !locations.every(({ segments }) => GREW_PATH_PATTERN.test(segments.join("/")))) {
    return undefined;
  }
  const trainingSequences = locations
    .filter(({ segments }) => segments[0] === "train")
    .map(({ path, segments: [, subject, view] }) => ({ path, person: `${subject}train`, condition: "00", view }));
  const testSequences = [...Map.groupBy(galleryLocations, ({ segments }) => segments[2])].flatMap(([person, group]) =>
    group
      .toSorted((a, b) => compareNatural(a.path, b.path))
      .map(({ path, segments }, index) => ({ path, person, condition: `0${index + 1}`, view: segments[3] })),
  );
  return [...trainingSequences, ...testSequences];
};

/** Each sequence has a directory for each modality, and "image" has the silhouettes. */
const parseFreeGait: LayoutParser = (locations) => {
  const imageLocations = locations.filter(({ segments }) => segments[3] === "image");
  if (imageLocations.length === 0 || locations.some(({ segments }) => segments.length !== 4)) return undefined;
  return imageLocations.map(({ path, segments: [person, condition, view] }) => ({ path, person, condition, view }));
};

const RAW_LAYOUTS: Record<string, LayoutParser> = {
  "Silhouette_view-number/person": parseOumvlp,
  "train/person/walk and test/gallery/person/walk": parseGrew,
  "person/device/walk/image": parseFreeGait,
};

/** Returns undefined if `locations` have none of these layouts. The sequences are not sorted. */
export function parseRawLayout(locations: readonly SequenceLocation[]): GaitDataset | undefined {
  for (const [layout, parseLayout] of Object.entries(RAW_LAYOUTS)) {
    const walks = parseLayout(locations);
    if (walks) return { layout, walks };
  }
  return undefined;
}

/** Whether a subject ID is that of GREW's unlabelled probes, which are of many subjects. */
export function isGrewProbeSet(subjectId: string): boolean {
  return subjectId === GREW_PROBE_DIRECTORY;
}
