// Converts the native exports of annotation tools, which name each point, to a `PoseSource`.

import { maxBy } from "es-toolkit";
import { formatTruncatedList, UserError } from "../../../../core/errors.js";
import type { Box, Point } from "../../../../core/geometry.js";
import type { SplitName } from "../../../../data/splits.js";
import { type KeypointCategory, selectCategories } from "../categories.js";
import {
  computeJointBox,
  estimateArea,
  type GroundTruthInstance,
  logNote,
  type PoseSource,
  type ReaderOptions,
} from "../dataset.js";
import { groupSubsetsBySplit } from "../files.js";
import { createLabelledSplitSource, type LabelledImage } from "../labelled-images.js";
import { resolveJointNames } from "../skeletons.js";

export interface ToolInstance {
  readonly category: string;
  /** The points by joint name, in pixels. An unlabelled joint is null or absent. */
  readonly points: ReadonlyMap<string, Point | null>;
  readonly box?: Box;
}

export interface ToolImage extends Omit<LabelledImage, "instances"> {
  /** The name of the file or subset that the image belongs to, which determines its split. */
  readonly subset: string;
  readonly instances: readonly ToolInstance[];
}

interface ToolExport {
  readonly layout: string;
  readonly imagesByFile: ReadonlyMap<string, readonly ToolImage[]>;
  readonly findSplit: (subset: string) => SplitName | undefined;
}

/** Lists the categories, with their joints in order of first occurrence. */
function listCategories(images: readonly ToolImage[]): KeypointCategory[] {
  const instances = images.flatMap((image) => image.instances);
  const categories = [...Map.groupBy(instances, ({ category }) => category)].map(([name, members]) => ({
    name,
    joints: [...new Set(members.flatMap(({ points }) => [...points.keys()]))],
  }));
  // Categories that share a skeleton may have their joints in another order, or never have some of them labelled.
  return categories.map(({ name, joints }) => {
    const hasNames = joints.some((joint) => !/^\d+$/.test(joint));
    const supersets = categories.filter((other) => hasNames && joints.every((joint) => other.joints.includes(joint)));
    return { id: name, name, skeleton: { joints: maxBy(supersets, (other) => other.joints.length)?.joints ?? joints } };
  });
}

function toGroundTruthInstance(
  { points, box: annotatedBox }: ToolInstance,
  jointNames: readonly string[],
): GroundTruthInstance {
  const joints = jointNames.map((name) => points.get(name) ?? null);
  const box = annotatedBox ?? computeJointBox(joints);
  return { joints, box, area: estimateArea(box), crowd: false };
}

/** Returns undefined if the export has no files. */
export function createToolSource(
  { layout, imagesByFile, findSplit }: ToolExport,
  options: ReaderOptions,
): PoseSource | undefined {
  const [firstFile, ...otherFiles] = imagesByFile.keys();
  if (firstFile === undefined) return undefined;
  const source = formatTruncatedList([firstFile, ...otherFiles], 1);
  const images = [...imagesByFile.values()].flat();
  const categories = listCategories(images);
  if (categories.length === 0) {
    const firstError = images.find(({ error }) => error)?.error;
    throw new UserError(firstError ?? `${source}: has no keypoint annotations. Label the joints, and export again.`);
  }
  const selectedCategories = selectCategories(categories, options, source);
  const selectedNames = new Set(selectedCategories.map(({ name }) => name));
  const [{ skeleton: annotatedSkeleton }] = selectedCategories;
  const skeleton = resolveJointNames(annotatedSkeleton, options.skeleton, source);
  const toLabelledImage = (image: ToolImage): LabelledImage => ({
    ...image,
    instances: image.instances
      .filter(({ category }) => selectedNames.has(category))
      .map((instance) => toGroundTruthInstance(instance, annotatedSkeleton.joints)),
  });

  const allSubsets = [...new Set(images.map(({ subset }) => subset))];
  const splits = [...groupSubsetsBySplit(allSubsets, findSplit, source, options)].flatMap(([splitName, subsets]) => {
    const splitImages = images.filter(({ subset }) => subsets.includes(subset));
    if (splitName === "test" && splitImages.every(({ instances, error }) => instances.length === 0 && !error)) {
      logNote(options, `${source}: the test split is left out, because it has no keypoint annotations.`);
      return [];
    }
    return [
      [splitName, createLabelledSplitSource(async () => splitImages.map(toLabelledImage), skeleton, source, options)],
    ];
  });
  return { layout, skeleton, splits: Object.fromEntries(splits) };
}

/** Logs how many annotations of each of the `kinds` are not read. `kinds` has one entry for each annotation. */
export function logUnreadAnnotations(kinds: readonly string[], source: string, options: ReaderOptions): void {
  const counts = [...Map.groupBy(kinds, (kind) => kind)].map(([kind, { length }]) => `${kind} (${length})`);
  if (counts.length > 0) logNote(options, `${source}: not reading these annotations: ${counts.join(", ")}.`);
}
