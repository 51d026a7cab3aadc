import type * as z from "zod";
import type { Point } from "../core/geometry.js";
import type { Pixels } from "../core/image.js";
import { validateWithSchema } from "../core/validate.js";
import { loadUserFunction } from "../platform/user-modules.js";
import type { Skeleton } from "../runtime/pose/skeleton.js";
import type { SampleIdentity } from "./sample-identity.js";
import type { BySplit, SplitName } from "./splits.js";
import type { FileErrors } from "./unreadable-files.js";

/** A dataset's samples, in the splits that a run would use, with the accessors that `validateDataset` needs. */
export interface DatasetIndex<Sample> {
  /** The name of the dataset's format. */
  readonly layout: string;
  /** The `terms` of the result of `check`: what a sample, a file and a category are called there. */
  readonly terms: { readonly samples: string; readonly files: string; readonly category: string };
  /** The plural noun for the dataset's files in error messages, such as "images". */
  readonly fileKind: string;
  readonly splits: BySplit<readonly Sample[]>;
  /** The splits that lissom held out, as opposed to those that the dataset defines. */
  readonly holdoutSplits: readonly SplitName[];
  /** The names of the joints, subjects or classes. */
  readonly categories: readonly string[];
  /** Errors that indexing has already found, such as those in annotation files. */
  readonly fileErrors?: Partial<BySplit<FileErrors>>;
  getCategories(sample: Sample): readonly string[];
  /** Returns the name, as messages show it, of the file that is read for `sample`. */
  getFileName(sample: Sample): string;
  /** Returns the file or directory that `sample` covers entirely. A duplicate of it in another split is a leak. */
  getSourcePath?(sample: Sample): string | undefined;
  /** Returns what must not occur in two splits. It is called after `readSample`. */
  getIdentity(sample: Sample): SampleIdentity;
  /** Decodes the file of `sample`, and throws a `UserError` if that is unreadable. */
  readSample(sample: Sample, split: SplitName): Promise<void>;
}

/** One sample as training sees it: several augmented crops, or the frames of one augmented clip. */
export interface SamplePreview {
  readonly label: string;
  readonly file: string;
  readonly images: readonly Pixels[];
  /** The keypoint labels of each of `images`, in its pixel coordinates. */
  readonly poses?: { readonly skeleton: Skeleton; readonly joints: readonly (readonly (Point | null)[])[] };
}

/** Calls the default export of the user's module at `path`, and validates the dataset that it returns. */
export async function loadDatasetModule<Dataset>(path: string, schema: z.ZodType<Dataset>): Promise<Dataset> {
  const createDataset = await loadUserFunction<() => unknown>(path);
  return validateWithSchema(schema, await createDataset(), path);
}

/** Joins the distinct format names of `datasets` that are used together, for the log. */
export function formatCombinedLayout(datasets: readonly { readonly layout: string }[]): string {
  return [...new Set(datasets.map(({ layout }) => layout))].join(" and ");
}
