import { dirname, relative } from "node:path";
import type { TaskName } from "../core/card.js";
import { chunk, compareNatural } from "../core/collections.js";
import { formatTruncatedList, UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import type { Pixels } from "../core/image.js";
import type { SamplePreview } from "../data/dataset.js";
import { type BySplit, mapSplits, SPLIT_NAMES, type SplitName } from "../data/splits.js";
import type { FileErrors } from "../data/unreadable-files.js";
import type { CheckedUnlabelledData, DatasetReport, Leak } from "../data/validation.js";
import { writeImage } from "../media/images.js";
import { type ContactSheetRow, renderContactSheet, stackVertically } from "../report/contact-sheet.js";
import { drawPoses } from "../report/overlays.js";
import { createPoseModelOpener } from "../tasks/predictor-loading.js";
import { getTaskSpec } from "../tasks/registry.js";
import type { Recipe } from "../train/recipe.js";
import { selectEvenlySpaced } from "../train/report-figures.js";

interface UnlabelledSummary {
  readonly samples: number;
  readonly files: number;
  /** The number of samples on the contact sheet, and of those in which the teacher is confident. */
  readonly previewed: number;
  readonly confident: number;
}

/** The fields from `layout` to `leaks` describe the labelled data, except for `problems`, which covers all files. */
export interface CheckResult {
  readonly task: TaskName;
  readonly layout: string;
  /** The nouns for the samples and their categories: people and joints, sequences and subjects, or clips and classes. */
  readonly terms: DatasetReport["index"]["terms"];
  /** The number of indexed samples, including unreadable ones. */
  readonly samples: BySplit<number>;
  /** The splits that the dataset lacks, and that a run would hold out from its training data. */
  readonly heldOut: readonly SplitName[];
  /** The number of samples in each category. */
  readonly counts: readonly ({ readonly name: string } & BySplit<number>)[];
  readonly files: number;
  readonly problems: readonly { readonly file: string; readonly message: string }[];
  readonly leaks: readonly Leak[];
  readonly unlabelled?: UnlabelledSummary;
  readonly notes: readonly string[];
  /** The path of the contact sheet, or null if no sample is readable. */
  readonly sheet: string | null;
}

const SHEET_ROW_COUNT = 8;
const SHEET_COLUMN_COUNT = 2;
const UNLABELLED_ROW_COUNT = 4;
const CHARACTER_WIDTH_PX = 8.5;
const MIN_PATH_LENGTH = 20;
const MAX_LISTED_LABELS = 20;

function countSamplesByCategory({ index }: DatasetReport): CheckResult["counts"] {
  const counts = new Map(index.categories.map((name) => [name, { name, train: 0, validation: 0, test: 0 }]));
  for (const split of SPLIT_NAMES) {
    for (const name of index.splits[split].flatMap(index.getCategories)) {
      (counts.get(name) as Record<SplitName, number>)[split]++;
    }
  }
  return [...counts.values()];
}

/** Selects samples from the first non-empty split, so that a dataset with only a test split also has previews. */
function selectPreviewSamples<Sample>({ readableSamples }: DatasetReport<Sample>): Sample[] {
  const samples = SPLIT_NAMES.map((split) => readableSamples[split]).find(({ length }) => length > 0) ?? [];
  return selectEvenlySpaced(samples, SHEET_ROW_COUNT * SHEET_COLUMN_COUNT);
}

async function createSheetRow({ label, file, images, poses }: SamplePreview, root: string): Promise<ContactSheetRow> {
  const overlays = images.map((image, index) => {
    if (!poses) return image;
    const keypoints = poses.joints[index].map((joint) => ({ x: 0, y: 0, ...joint, score: joint ? 1 : 0 }));
    return drawPoses(image, [keypoints], poses.skeleton);
  });
  const rowCharacterCount = Math.floor((images.length * images[0].width) / CHARACTER_WIDTH_PX);
  const maxPathLength = Math.max(MIN_PATH_LENGTH, rowCharacterCount - label.length);
  const path = relative(root, file).replace(/^(\.\.[\\/])+/, "");
  // A long path is truncated at its start, since its end identifies the sample.
  const truncatedPath = path.length > maxPathLength ? `…${path.slice(-maxPathLength)}` : path;
  return { label: `${label} · ${truncatedPath}`, images: await Promise.all(overlays) };
}

/** Lays out `previews` in columns of `rowCount`, below `heading`. Their paths are shown relative to `root`. */
async function renderPreviewSheet(
  previews: readonly SamplePreview[],
  { heading, rowCount, root }: { heading: string; rowCount: number; root: string },
): Promise<Pixels | undefined> {
  if (previews.length === 0) return undefined;
  const rows = await Promise.all(previews.map((preview) => createSheetRow(preview, root)));
  const legend = previews[0].poses ? " Left is orange, right is blue." : "";
  const columns = await Promise.all(chunk(rows, rowCount).map(renderContactSheet));
  return renderContactSheet([{ label: heading + legend, images: columns }]);
}

/** The findings on one kind of data, and its section of the contact sheet. */
interface CheckedPart<Summary> {
  readonly summary: Summary;
  readonly fileErrors: FileErrors;
  readonly sheet?: Pixels;
}

type LabelledSummary = Pick<CheckResult, "layout" | "terms" | "samples" | "heldOut" | "counts" | "files" | "leaks">;

const NO_LABELLED_DATA: LabelledSummary = {
  layout: "unlabelled",
  terms: { samples: "samples", files: "files", category: "label" },
  samples: { train: 0, validation: 0, test: 0 },
  heldOut: [],
  counts: [],
  files: 0,
  leaks: [],
};

async function checkLabelledData(recipe: Recipe, notify: JobEventListener): Promise<CheckedPart<LabelledSummary>> {
  const spec = getTaskSpec(recipe.task);
  await using dataset = await spec.checkDataset(recipe, notify, createPoseModelOpener("cpu", notify));
  const { report } = dataset;
  const previews = await Promise.all(
    selectPreviewSamples(report).map((sample, row) => dataset.previewSample(sample, [recipe.seed, "check", row])),
  );

  const { layout, terms, splits, holdoutSplits } = report.index;
  const counts = countSamplesByCategory(report);
  const untrainedLabels = counts.filter(({ train }) => train === 0).map(({ name }) => name);
  if (splits.train.length === 0) {
    notify(createNoteEvent("There is no training split, so this dataset can only be used for evaluation."));
  } else if (untrainedLabels.length > 0 && !spec.hasDisjointSplitLabels) {
    const labels = formatTruncatedList(untrainedLabels, MAX_LISTED_LABELS);
    notify(createNoteEvent(`No training ${terms.samples} have the label ${labels}.`));
  }
  const sheetOptions = { heading: "Augmented as in training.", rowCount: SHEET_ROW_COUNT, root: recipe.data[0] };
  return {
    summary: {
      layout,
      terms,
      samples: mapSplits(splits, ({ length }) => length),
      heldOut: holdoutSplits,
      counts,
      files: report.fileCount,
      leaks: report.leaks.map(({ sampleCount, ...leak }) => leak),
    },
    fileErrors: report.problems,
    sheet: await renderPreviewSheet(previews, sheetOptions),
  };
}

async function checkUnlabelledData(recipe: Recipe, notify: JobEventListener): Promise<CheckedPart<UnlabelledSummary>> {
  const { openInputModels } = await import("../experiments/training-context.js");
  const { selectHardware } = await import("../torch/device.js");
  await using resources = new AsyncDisposableStack();
  const models = await openInputModels(recipe, resources, notify);
  const context = { ...models, device: selectHardware(recipe).device, notify };
  const checked = await getTaskSpec(recipe.task).checkUnlabelled?.(recipe, context);
  const { sampleCount, fileCount, fileErrors, previews, confidentPreviewCount } = checked as CheckedUnlabelledData;
  const paths = (recipe.unlabelled ?? []).join(", ");
  if (sampleCount === 0) {
    throw new UserError(`${paths}: no usable unlabelled samples. Check --detector or --boxes, or pass other data.`);
  }
  const heading = "Unlabelled crops, with the teacher's confident keypoints.";
  const root = dirname(previews[0].file);
  return {
    summary: { samples: sampleCount, files: fileCount, previewed: previews.length, confident: confidentPreviewCount },
    fileErrors,
    sheet: await renderPreviewSheet(previews, { heading, rowCount: UNLABELLED_ROW_COUNT, root }),
  };
}

export async function runCheckJob(
  { recipe, sheetPath }: { recipe: Recipe; sheetPath: string },
  listener: JobEventListener,
): Promise<CheckResult> {
  const notes: string[] = [];
  const notify: JobEventListener = (event) => {
    if (event.type === "note") notes.push(event.text);
    listener(event);
  };
  const labelled = recipe.data.length > 0 ? await checkLabelledData(recipe, notify) : undefined;
  const unlabelled = recipe.unlabelled?.length ? await checkUnlabelledData(recipe, notify) : undefined;
  const parts = [labelled, unlabelled].filter((part) => part !== undefined);
  const sheets = parts.flatMap(({ sheet }) => sheet ?? []);
  if (sheets.length > 0) await writeImage(sheetPath, await stackVertically(sheets), { drawing: true });
  return {
    task: recipe.task,
    ...(labelled?.summary ?? NO_LABELLED_DATA),
    ...(unlabelled && { unlabelled: unlabelled.summary }),
    problems: parts
      .flatMap(({ fileErrors }) => [...fileErrors])
      .map(([file, message]) => ({ file, message }))
      .sort((a, b) => compareNatural(a.file, b.file)),
    notes,
    sheet: sheets.length > 0 ? sheetPath : null,
  };
}
