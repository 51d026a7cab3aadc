// The import options that a pose model's file may leave undetermined, and that are never guessed.

import { UserError } from "../../../core/errors.js";
import { UnknownInputSizeError } from "../../../models/input-size.js";
import { findJointIndices, isIdentityPermutation, SKELETONS, type Skeleton } from "../../../runtime/pose/skeleton.js";

/** The labelled data on which `import` scores the model. */
export interface ImportDataOptions {
  readonly data?: readonly string[];
  readonly category?: string | number;
}

/** Returns the name of the built-in skeleton that has `jointCount` joints. */
export function findBuiltInSkeletonName(jointCount: number): string | undefined {
  return Object.entries(SKELETONS).find(([, { joints }]) => joints.length === jointCount)?.[0];
}

/**
 * Returns the skeleton of the dataset at `data` if it has `jointCount` joints, and otherwise the built-in skeleton of
 * that size. The score on `data` then shows whether the model has it. Returns undefined without `data`, and if the
 * dataset has a built-in skeleton's joints in another order, since the model could have either order.
 */
export async function findSkeletonForData(
  jointCount: number,
  { data, category }: ImportDataOptions,
): Promise<Skeleton | undefined> {
  if (!data) return undefined;
  const { detectDatasetFormat } = await import("../datasets/open.js");
  const builtIn = Object.values<Skeleton>(SKELETONS).find(({ joints }) => joints.length === jointCount);
  const { skeleton } = await detectDatasetFormat(data[0], { category, jointCount });
  if (skeleton.joints.length !== jointCount) return builtIn;
  const indices = builtIn ? findJointIndices(skeleton.joints, builtIn.joints) : [-1];
  if (indices.includes(-1)) return skeleton;
  return isIdentityPermutation(indices) ? builtIn : undefined;
}

type RequiredOption = "size" | "channels" | "skeleton";

/** Throws one error that names each of `options` that is undefined. */
export function assertOptionsDetermined<Options extends Partial<Record<RequiredOption, unknown>>>(
  options: Options,
  jointCount: number,
  modelName: string,
): asserts options is { [Name in keyof Options]-?: NonNullable<Options[Name]> } {
  const missingNames = (Object.keys(options) as RequiredOption[]).filter((name) => options[name] === undefined);
  if (missingNames.length === 0) return;
  if (String(missingNames) === "size") throw new UnknownInputSizeError(modelName);
  const builtInName = findBuiltInSkeletonName(jointCount);
  const descriptions = {
    size: "its input size (--size N or HxW)",
    channels: "its channel order (--channels rgb or bgr)",
    skeleton: `the names of its ${jointCount} joints (--skeleton ${builtInName ? `${builtInName}, or ` : ""}a list or file of names)`,
  };
  const list = new Intl.ListFormat("en", { type: "disjunction" }).format(
    missingNames.map((name) => descriptions[name]),
  );
  throw new UserError(
    `${modelName}: the file does not record ${list}. Pass what the model was trained with, or pass --data with ` +
      "labelled images, whose joints are in the model's order, to choose by score.",
  );
}
