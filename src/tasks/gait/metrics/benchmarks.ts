// Recognizes the public benchmarks by their labels, and states how far a score is comparable with their published ones.

import { range } from "../../../core/math.js";
import { hasLegacyFileRules } from "../../../formats/legacy-files.js";
import type { Partition, SequenceLabel, SequenceLists } from "../datasets/dataset.js";
import {
  CASIA_B_CONDITIONS,
  CCPG_CONDITIONS,
  filterByCondition,
  GREW_CONDITIONS,
  OUMVLP_CONDITIONS,
  type ProtocolName,
  SUSTECH1K_CONDITIONS,
  splitByLists,
} from "./protocols.js";

interface Benchmark {
  readonly title: string;
  readonly testSubjectCount: number;
  /** Present if the views are fixed, and the score depends on which of them the data has. */
  readonly viewCount?: number;
  /** Present if the subjects of each split follow from their numbers. */
  createPartition?(): Partition;
}

/** Returns the zero-padded IDs from `start` up to, but not including, `end`. */
function createSubjectIds(start: number, end: number, digitCount: number, step = 1): string[] {
  return range(Math.ceil((end - start) / step)).map((index) => String(start + step * index).padStart(digitCount, "0"));
}

const createPartition = (train: string[], test: string[]): Partition => ({ train, validation: [], test });

export const BENCHMARKS: Partial<Record<ProtocolName, Benchmark>> = {
  "casia-b": {
    title: "CASIA-B",
    testSubjectCount: 50,
    viewCount: 11,
    createPartition: () => createPartition(createSubjectIds(1, 75, 3), createSubjectIds(75, 125, 3)),
  },
  ccpg: {
    title: "CCPG",
    testSubjectCount: 100,
    createPartition: () => createPartition(createSubjectIds(0, 100, 3), createSubjectIds(100, 200, 3)),
  },
  oumvlp: {
    title: "OU-MVLP",
    testSubjectCount: 5154,
    viewCount: 14,
    createPartition: () =>
      createPartition(createSubjectIds(1, 10_307, 5, 2), [...createSubjectIds(2, 10_307, 5, 2), "10307"]),
  },
  grew: {
    title: "GREW",
    testSubjectCount: 6000,
    createPartition: () =>
      createPartition(
        createSubjectIds(1, 20_001, 5).map((subjectId) => `${subjectId}train`),
        createSubjectIds(1, 6001, 5),
      ),
  },
  gait3d: { title: "Gait3D", testSubjectCount: 1000 },
  freegait: { title: "FreeGait", testSubjectCount: 695 },
  sustech1k: { title: "SUSTech1K", testSubjectCount: 800 },
};

/** The protocols that take their probes and gallery from the lists of a partition file. */
export const LIST_PROTOCOLS: readonly ProtocolName[] = ["gait3d", "freegait", "listed"];

const OUMVLP_LABEL_PATTERN = /^\d{5}\/0[01]\/(0(00|15|30|45|60|75|90)|1(80|95)|2(10|25|40|55|70))$/;
/** The third level is a random name of eight characters. */
const GREW_LABEL_PATTERN = /^(\d{5}train\/00|\d{5}\/0[12])\/(?!\d+$)\w{6,}$/;

/** Returns a benchmark's protocol if every label follows its naming and all its required conditions occur. */
export function detectProtocol(labels: readonly SequenceLabel[], lists: SequenceLists = {}): ProtocolName {
  const hasConditions = (patterns: readonly RegExp[]): boolean =>
    patterns.every((pattern) => filterByCondition(labels, pattern).length > 0);
  const matchesConditions = (namingPattern: RegExp, requiredConditions: readonly RegExp[]): boolean =>
    labels.every(({ condition }) => namingPattern.test(condition)) && hasConditions(requiredConditions);
  const matchesLabels = (namingPattern: RegExp): boolean =>
    labels.every(({ person, condition, view }) => namingPattern.test(`${person}/${condition}/${view}`));

  const listedSplit = splitByLists(labels, lists);
  if (listedSplit.probes.length > 0 && listedSplit.gallery.length > 0) {
    if (matchesConditions(/^camid\d+_videoid\d+$/, [])) return "gait3d";
    return matchesConditions(/^devid_?\d+$/, []) ? "freegait" : "listed";
  }
  const casiaBConditions = [CASIA_B_CONDITIONS.gallery, ...Object.values(CASIA_B_CONDITIONS.probes)];
  if (matchesConditions(/^(nm|bg|cl)-0[1-6]$/, casiaBConditions)) return "casia-b";
  if (matchesConditions(/^U\d_D\d/, Object.values(CCPG_CONDITIONS).flatMap(Object.values))) return "ccpg";
  const { gallery, probes } = SUSTECH1K_CONDITIONS;
  if (matchesConditions(/^\d\d-[a-z]{2}/, [gallery, probes.Normal, probes.Bag])) return "sustech1k";
  if (hasLegacyFileRules()) return "default";
  const hasSeveralViews = labels.some(({ view }) => view !== labels[0].view);
  const oumvlpConditions = [OUMVLP_CONDITIONS.gallery, OUMVLP_CONDITIONS.probes.NM];
  if (matchesLabels(OUMVLP_LABEL_PATTERN) && hasSeveralViews && hasConditions(oumvlpConditions)) return "oumvlp";
  if (matchesLabels(GREW_LABEL_PATTERN) && hasConditions(Object.values(GREW_CONDITIONS))) return "grew";
  return "default";
}

/** Returns the reason why scores on `testLabels` are not those of the protocol's benchmark, if there is one. */
export function describeBenchmarkMismatch(
  protocol: ProtocolName,
  testLabels: readonly SequenceLabel[],
): string | undefined {
  const benchmark = BENCHMARKS[protocol];
  if (!benchmark) return undefined;
  const { title, testSubjectCount, viewCount } = benchmark;
  const describeCount = (field: "person" | "view", noun: string, expectedCount?: number): string[] => {
    const count = new Set(testLabels.map((label) => label[field])).size;
    return expectedCount && count !== expectedCount ? [`${count} ${noun} instead of ${expectedCount}`] : [];
  };
  const differences = [
    ...describeCount("person", "subjects", testSubjectCount),
    ...describeCount("view", "views", viewCount),
  ];
  const consequence = `The scores are not comparable with those published on ${title}`;
  if (differences.length > 0) return `${consequence}: the test data has ${differences.join(", and ")}.`;
  if (protocol !== "grew") return undefined;
  return `${consequence}, which come from its evaluation server: this is OpenGait's local protocol.`;
}
