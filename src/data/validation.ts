import { formatTruncatedList } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import type { DatasetIndex, SamplePreview } from "./dataset.js";
import { findDuplicateFiles } from "./duplicates.js";
import { createIdentityMatcher } from "./sample-identity.js";
import type { SeedKey } from "./sampling.js";
import { type BySplit, mapSplits, SPLIT_NAMES, type SplitName } from "./splits.js";
import { assertFilesSkippable, type FileErrors, findUnreadableFiles } from "./unreadable-files.js";

// `check` reports the whole result of `validateDataset`, and training passes it to `assertDatasetUsable`.

/** Data that occurs in two splits. */
export interface Leak {
  readonly splits: readonly [SplitName, SplitName];
  /** The names of the shared sources, and the files in the second split that duplicate a sample of the first. */
  readonly shared: readonly string[];
}

interface CountedLeak extends Leak {
  /** The number of affected samples in the second split. */
  readonly sampleCount: number;
}

export interface DatasetReport<Sample = unknown> {
  readonly index: DatasetIndex<Sample>;
  readonly fileCount: number;
  /** The errors of the unreadable files, which `check` reports as `problems`. */
  readonly problems: FileErrors;
  readonly readableSamples: BySplit<readonly Sample[]>;
  readonly leaks: readonly CountedLeak[];
}

/** What a task provides to `check`: the report on its dataset, and an open loader for previews. */
export interface CheckedDataset<Sample = unknown> extends AsyncDisposable {
  readonly report: DatasetReport<Sample>;
  /** Loads `sample` with the augmentation that `seedKey` determines. */
  previewSample(sample: Sample, seedKey: SeedKey): Promise<SamplePreview>;
}

/** What `check` finds in unlabelled data. */
export interface CheckedUnlabelledData {
  readonly sampleCount: number;
  readonly fileCount: number;
  readonly fileErrors: FileErrors;
  /** Evenly spaced samples, with the teacher's predictions. */
  readonly previews: readonly SamplePreview[];
  /** The number of `previews` in which the teacher is confident. */
  readonly confidentPreviewCount: number;
}

/** Runs `validate`, and returns its report for `check`. The result owns `loader`, which is closed if `validate` fails. */
export async function openCheckedDataset<Sample>(
  loader: AsyncDisposable,
  validate: () => Promise<DatasetReport<Sample>>,
  previewSample: CheckedDataset<Sample>["previewSample"],
): Promise<CheckedDataset<Sample>> {
  await using cleanup = new AsyncDisposableStack();
  cleanup.use(loader);
  const report = await validate();
  const resources = cleanup.move();
  return { report, previewSample, [Symbol.asyncDispose]: () => resources.disposeAsync() };
}

const SPLIT_PAIRS: readonly Leak["splits"][] = [
  ["train", "validation"],
  ["train", "test"],
  ["validation", "test"],
];

async function findLeaks<Sample>(
  index: DatasetIndex<Sample>,
  splits: BySplit<readonly Sample[]>,
): Promise<CountedLeak[]> {
  const identities = mapSplits(splits, (samples) => samples.map(index.getIdentity));
  const listSourcePaths = (samples: readonly Sample[]): string[] =>
    samples.flatMap((sample) => index.getSourcePath?.(sample) ?? []);
  const leaks: CountedLeak[] = [];
  for (const [first, second] of SPLIT_PAIRS) {
    if (splits[first].length === 0 || splits[second].length === 0) continue;
    const findMatchingField = createIdentityMatcher(identities[first]);
    // A copy that has too little detail for a hash, or other annotations, is found by its bytes.
    const duplicatePaths = await findDuplicateFiles(listSourcePaths(splits[first]), listSourcePaths(splits[second]));
    const sharedNames = splits[second].flatMap((sample, sampleIndex) => {
      const identity = identities[second][sampleIndex];
      const field = findMatchingField(identity);
      if (field === "source") return identity.source as string;
      return field || duplicatePaths.has(index.getSourcePath?.(sample) ?? "") ? index.getFileName(sample) : [];
    });
    if (sharedNames.length === 0) continue;
    leaks.push({ splits: [first, second], shared: [...new Set(sharedNames)], sampleCount: sharedNames.length });
  }
  return leaks;
}

/** Reads every file of a dataset once, and looks for leaks between the splits of the readable samples. */
export async function validateDataset<Sample>(
  index: DatasetIndex<Sample>,
  notify: JobEventListener,
): Promise<DatasetReport<Sample>> {
  const problems: FileErrors = new Map(SPLIT_NAMES.flatMap((split) => [...(index.fileErrors?.[split] ?? [])]));
  const firstSampleByFile = new Map<string, [Sample, SplitName]>();
  for (const split of SPLIT_NAMES) {
    for (const sample of index.splits[split]) {
      const file = index.getFileName(sample);
      if (!firstSampleByFile.has(file) && !problems.has(file)) firstSampleByFile.set(file, [sample, split]);
    }
  }
  const fileCount = firstSampleByFile.size + problems.size;

  const readFile = (file: string): Promise<void> =>
    index.readSample(...(firstSampleByFile.get(file) as [Sample, SplitName]));
  const readErrors = await findUnreadableFiles([...firstSampleByFile.keys()], readFile, notify);
  for (const [file, message] of readErrors) problems.set(file, message);

  const isReadable = (sample: Sample): boolean => !problems.has(index.getFileName(sample));
  const readableSamples = mapSplits(index.splits, (samples) => samples.filter(isReadable));
  return { index, fileCount, problems, readableSamples, leaks: await findLeaks(index, readableSamples) };
}

export function formatLeakWarning({ splits, shared }: Leak): string {
  const [first, second] = splits.map((split) => (split === "train" ? "training" : split));
  return `${formatTruncatedList(shared)}: in both the ${first} and the ${second} data, so scores will be too high.`;
}

/** Throws if `report` has unreadable files that may not be skipped, and otherwise logs them and any leaks. */
export function assertDatasetUsable<Sample>(
  report: DatasetReport<Sample>,
  skipUnreadable: boolean,
  { notify, unreadableFileHint }: { readonly notify: JobEventListener; readonly unreadableFileHint?: string },
): void {
  const { index, fileCount, problems, readableSamples, leaks } = report;
  // A holdout split belongs to no benchmark, so it may lose some of its files, as the training split may.
  const canSkipFiles = (split: SplitName): boolean =>
    split === "train" || (index.holdoutSplits.includes(split) && readableSamples[split].length > 0);
  const evaluationFiles = SPLIT_NAMES.filter((split) => !canSkipFiles(split)).flatMap((split) => [
    ...index.splits[split].map(index.getFileName),
    ...(index.fileErrors?.[split]?.keys() ?? []),
  ]);
  const { fileKind } = index;
  assertFilesSkippable(problems, fileCount, { fileKind, evaluationFiles, skipUnreadable, unreadableFileHint }, notify);
  for (const leak of leaks) notify(createNoteEvent(formatLeakWarning(leak)));
}
