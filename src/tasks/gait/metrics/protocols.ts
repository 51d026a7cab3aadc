import { compareNatural } from "../../../core/collections.js";
import type { SequenceLabel, SequenceLists } from "../datasets/dataset.js";

export const PROTOCOL_NAMES = [
  "casia-b",
  "gait3d",
  "ccpg",
  "sustech1k",
  "oumvlp",
  "grew",
  "freegait",
  "listed",
  "default",
] as const;
export type ProtocolName = (typeof PROTOCOL_NAMES)[number];

export interface ProbeGallerySplit<Sequence> {
  /** The query sequences to identify. */
  readonly probes: readonly Sequence[];
  /** The enrolled sequences that each probe is compared with. */
  readonly gallery: readonly Sequence[];
}

// The benchmarks select sequences by condition. Each key of `probes`, and each key of CCPG_CONDITIONS, is a probe
// subset, which the benchmark's results table reports as one column.
export const CASIA_B_CONDITIONS = {
  gallery: /^nm-0[1-4]$/,
  probes: { NM: /^nm-0[56]$/, BG: /^bg-0[12]$/, CL: /^cl-0[12]$/ },
};

export const OUMVLP_CONDITIONS = { gallery: /^01$/, probes: { NM: /^00$/ } };

/** OpenGait's local evaluation. GREW's own protocol has probes whose subjects only its server knows. */
export const GREW_CONDITIONS = { gallery: /^01$/, probes: /^02$/ };

export const SUSTECH1K_CONDITIONS = {
  gallery: /00-nm/,
  probes: {
    Normal: /01-nm/,
    Bag: /bg/,
    Clothing: /cl/,
    Carrying: /cr/,
    Umbrella: /ub/,
    Uniform: /uf/,
    Occlusion: /oc/,
    Night: /nt/,
    Overall: /0[1-4]/,
  },
};

export const CCPG_CONDITIONS = {
  CL: { probes: /^U0_D0(_BG)?$/, gallery: /^(U1_D1|U2_D2|U3_D3)$/ },
  UP: { probes: /^U3_D3$/, gallery: /^U0_D3$/ },
  DN: { probes: /^U1_D0$/, gallery: /^U1_D1$/ },
  BG: { probes: /^U0_D0_BG$/, gallery: /^U0_D0$/ },
};

export function filterByCondition<Sequence extends SequenceLabel>(
  sequences: readonly Sequence[],
  pattern: RegExp,
): Sequence[] {
  return sequences.filter(({ condition }) => pattern.test(condition));
}

/** Gait3D's and FreeGait's split, by the lists of a partition file. Without lists there are no probes. */
export function splitByLists<Sequence extends SequenceLabel>(
  sequences: readonly Sequence[],
  lists: SequenceLists = {},
): ProbeGallerySplit<Sequence> {
  function selectSequences(names: readonly string[], isListed: boolean): Sequence[] {
    const nameSet = new Set(names);
    return sequences.filter(
      ({ person, condition, view }) => nameSet.has(`${person}-${condition}-${view}`) === isListed,
    );
  }
  const { probes, gallery } = lists;
  return {
    probes: gallery && !probes ? selectSequences(gallery, false) : selectSequences(probes ?? [], true),
    gallery: gallery ? selectSequences(gallery, true) : selectSequences(probes ?? [], false),
  };
}

/**
 * Clears the views if no two subjects have a common one. The third directory level is then each sequence's own name,
 * and a search of one view's gallery could find only one subject.
 */
export function clearUnsharedViews<Sequence extends SequenceLabel>(
  sequences: readonly Sequence[],
): readonly Sequence[] {
  const viewGroups = [...Map.groupBy(sequences, ({ view }) => view).values()];
  const hasSharedView = viewGroups.some((group) => group.some(({ person }) => person !== group[0].person));
  return hasSharedView ? sequences : sequences.map((sequence) => ({ ...sequence, view: "" }));
}

/** Groups sequences into an array indexed [subject][view][sequence]. */
function groupBySubjectAndView<Sequence extends SequenceLabel>(sequences: readonly Sequence[]): Sequence[][][] {
  const subjectGroups = [...Map.groupBy(sequences, ({ person }) => person).values()];
  return subjectGroups.map((group) => [...Map.groupBy(group, ({ view }) => view).values()]);
}

export function hasMultiViewSubject(sequences: readonly SequenceLabel[]): boolean {
  return groupBySubjectAndView(sequences).some((viewGroups) => viewGroups.length > 1);
}

/**
 * The default split: for each subject and view, the first half of the sequences is gallery and the rest are probes.
 * The only sequence of a view is in the gallery, and is also a probe if its subject has another view.
 */
export function splitByHalves<Sequence extends SequenceLabel>(
  sequences: readonly Sequence[],
): ProbeGallerySplit<Sequence> {
  const sortedSequences = sequences.toSorted((a, b) => compareNatural(a.condition, b.condition));
  const splits = groupBySubjectAndView(sortedSequences).flatMap((viewGroups) =>
    viewGroups.map((group): ProbeGallerySplit<Sequence> => {
      if (group.length === 1) return { gallery: group, probes: viewGroups.length > 1 ? group : [] };
      const galleryCount = Math.floor(group.length / 2);
      return { gallery: group.slice(0, galleryCount), probes: group.slice(galleryCount) };
    }),
  );
  return { probes: splits.flatMap(({ probes }) => probes), gallery: splits.flatMap(({ gallery }) => gallery) };
}
