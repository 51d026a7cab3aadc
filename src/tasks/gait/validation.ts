import { formatTruncatedList } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { unstackPixels } from "../../core/image.js";
import { unstackArray } from "../../core/ndarray.js";
import type { SampleIdentity } from "../../data/sample-identity.js";
import { mapSplits, type SplitName } from "../../data/splits.js";
import { type CheckedDataset, type DatasetReport, openCheckedDataset, validateDataset } from "../../data/validation.js";
import {
  filterSequencesBySubject,
  type GaitDataset,
  type GaitSequence,
  listSubjectIds,
  type Partition,
} from "./datasets/dataset.js";
import { loadGaitDatasets } from "./datasets/open.js";
import { resolveStudentModality } from "./defaults.js";
import { SequenceLoader } from "./loader.js";
import type { GaitRecipe } from "./recipes.js";
import { resolvePartition } from "./splits.js";

interface GaitDatasetIndex extends GaitDataset {
  readonly partition: Partition;
  /** The splits that lissom held out, as opposed to those that a partition file or a protocol defines. */
  readonly holdoutSplits: readonly SplitName[];
}

/** Lists the sequences and assigns their subjects to splits, without reading any frame. */
export async function indexGaitDataset(recipe: GaitRecipe, notify: JobEventListener): Promise<GaitDatasetIndex> {
  const dataset = await loadGaitDatasets(recipe.data, notify);
  const { heldOut: holdoutSplits, ...partition } = await resolvePartition(recipe, dataset.walks, notify);
  const assignedSubjects = new Set([...partition.train, ...partition.validation, ...partition.test]);
  const unusedSubjects = listSubjectIds(dataset.walks).filter((subject) => !assignedSubjects.has(subject));
  if (unusedSubjects.length > 0) {
    notify(
      createNoteEvent(`Subjects in no split of the partition are skipped: ${formatTruncatedList(unusedSubjects)}.`),
    );
  }
  return { ...dataset, partition, holdoutSplits };
}

/** Reads and aligns every sequence, and adds the frame count of each readable one to `frameCounts`, by path. */
export async function validateGaitDataset(
  { layout, walks: sequences, partition: { train, validation, test }, holdoutSplits }: GaitDatasetIndex,
  loader: SequenceLoader,
  notify: JobEventListener,
  frameCounts?: Map<string, number>,
): Promise<DatasetReport<GaitSequence>> {
  const identities = new Map<string, SampleIdentity>();
  let totalBlankFrameCount = 0;
  const report = await validateDataset(
    {
      layout,
      terms: { samples: "walks", files: "walks", category: "person" },
      fileKind: "sequences",
      splits: mapSplits({ train, validation, test }, (subjects) => filterSequencesBySubject(subjects, sequences)),
      holdoutSplits,
      categories: listSubjectIds(sequences),
      getCategories: ({ person }) => [person],
      getFileName: ({ path }) => path,
      getIdentity: ({ path, person }) => ({ ...identities.get(path), source: person }),
      async readSample({ path }) {
        const { frameCount, blankFrameCount, identity } = await loader.preloadSequence(path);
        frameCounts?.set(path, frameCount);
        identities.set(path, identity);
        totalBlankFrameCount += blankFrameCount;
      },
    },
    notify,
  );
  if (totalBlankFrameCount > 0) notify(createNoteEvent(`${totalBlankFrameCount} blank frames were dropped.`));
  return report;
}

const PREVIEW_FRAME_COUNT = 10;

/** Validates a dataset for `check`. A preview is the first frames of one augmented clip. */
export async function checkGaitDataset(
  recipe: GaitRecipe,
  notify: JobEventListener,
): Promise<CheckedDataset<GaitSequence>> {
  const index = await indexGaitDataset(recipe, notify);
  const { frames: frameCount = PREVIEW_FRAME_COUNT, sampling, augment } = recipe;
  const loader = new SequenceLoader("cpu", resolveStudentModality(recipe.model, undefined), true);
  return openCheckedDataset(
    loader,
    () => validateGaitDataset(index, loader, notify),
    async ({ person, path }, seedKey) => {
      const batch = await loader.loadBatch([{ path, seedKey: seedKey }], { frameCount, sampling, augment });
      const [clip] = unstackArray(batch);
      return { label: person, file: path, images: unstackPixels(clip).slice(0, PREVIEW_FRAME_COUNT) };
    },
  );
}
