import * as z from "zod";
import { formatTruncatedList, getRegistryEntry, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { range } from "../../../core/math.js";
import { arePlaceholderNames } from "../../../core/names.js";
import { validateWithSchema } from "../../../core/validate.js";
import { isPathLike } from "../../../formats/files.js";
import { readYaml } from "../../../formats/text.js";
import {
  findJointIndices,
  inferFlippedJoints,
  isIdentityPermutation,
  makeSkeleton,
  SKELETONS,
  type Skeleton,
  toCardSkeleton,
  validateFlipIndices,
} from "../../../runtime/pose/skeleton.js";

/** The skeleton that an annotation file defines. Only the joint names are required. */
export type AnnotatedSkeleton = Pick<Skeleton, "joints"> & Partial<Skeleton>;

/** A skeleton that replaces the one in a dataset's files. It always replaces joint names that are only numbers. */
export interface SkeletonOverride extends Skeleton {
  /** The other joint names that it replaces: only placeholders, such as "new-point-0", or any. */
  readonly replaces?: "placeholders" | "any";
  /** Whether it is an error if no dataset has this skeleton afterwards. */
  readonly isRequired?: boolean;
}

const MAX_LISTED_JOINTS = 20;

const jointIndexSchema = z.int().nonnegative();
const skeletonFileSchema = z.strictObject({
  joints: z.array(z.coerce.string()).min(1),
  mirror: z.array(jointIndexSchema).optional(),
  limbs: z.array(z.tuple([jointIndexSchema, jointIndexSchema])).optional(),
});

/** Resolves the `skeleton` option: a built-in skeleton's name, a list of joint names, or the path of a YAML file. */
export async function resolveSkeleton(option: string | string[] | undefined): Promise<Skeleton | undefined> {
  if (option === undefined) return undefined;
  if (Array.isArray(option)) return makeSkeleton({ joints: option }, "--skeleton");
  if (!isPathLike(option)) return getRegistryEntry<Skeleton>(SKELETONS, option.toLowerCase(), "skeleton");
  const content = await readYaml(option);
  if (!content || typeof content !== "object") {
    throw new UserError(`${option}: expected a list of joints, such as "joints: [nose, left_paw]".`);
  }
  const definition = Array.isArray(content) ? { joints: content } : content;
  return makeSkeleton(validateWithSchema(skeletonFileSchema, definition, option), option);
}

interface SkeletonOptions {
  readonly data: readonly string[];
  readonly skeleton?: string | string[];
  readonly legacyConventions?: boolean;
}

/** Resolves the skeleton with which the datasets are opened: the `skeleton` option, or else `modelSkeleton`. */
export async function resolveSkeletonOverride(
  { data, skeleton: option, legacyConventions }: SkeletonOptions,
  modelSkeleton?: Skeleton,
): Promise<SkeletonOverride | undefined> {
  const skeleton = await resolveSkeleton(option);
  if (legacyConventions) return skeleton;
  if (!skeleton) return modelSkeleton && { ...modelSkeleton, replaces: "placeholders" };
  // Among several datasets, the option is for those that have no joint names.
  return { ...skeleton, replaces: data.length === 1 ? "any" : "placeholders", isRequired: true };
}

/** Throws if `override` is required, but none of `datasets` has its joints and its flip indices. */
export function assertSkeletonApplied(
  override: SkeletonOverride | undefined,
  datasets: readonly { readonly path: string; readonly skeleton: Skeleton }[],
): void {
  if (!override?.isRequired) return;
  const isApplied = ({ joints, mirror }: Skeleton): boolean =>
    hasSameJoints(joints, override.joints) && (!override.mirror || String(mirror) === String(override.mirror));
  if (datasets.some(({ skeleton }) => isApplied(skeleton))) return;
  const [{ path, skeleton }] = datasets;
  throw new UserError(
    `--skeleton does not apply to ${path}, whose ${skeleton.joints.length} joints are ` +
      `${formatTruncatedList(skeleton.joints, MAX_LISTED_JOINTS)}. It cannot add, remove or reorder joints, change ` +
      "those that a format defines, or rename the named joints of several datasets. Correct --skeleton, or remove it.",
  );
}

function hasSameJoints(joints: readonly string[], otherJoints: readonly string[]): boolean {
  return joints.length === otherJoints.length && isIdentityPermutation(findJointIndices(joints, otherJoints));
}

/** Returns "1", "2", … as the names of joints that an annotation file does not name. */
export function createNumberedJointNames(jointCount: number): string[] {
  return range(jointCount).map((index) => String(index + 1));
}

/** Whether `override` replaces `joints`. A name that both have at different indices means that their orders differ. */
function shouldReplaceJoints(joints: readonly string[], override: SkeletonOverride): boolean {
  if (joints.every((name) => /^\d+$/.test(name))) return true;
  if (!override.replaces || joints.length !== override.joints.length) return false;
  if (findJointIndices(joints, override.joints).some((index, joint) => index >= 0 && index !== joint)) return false;
  return override.replaces === "any" || arePlaceholderNames(joints) || hasSameJoints(joints, override.joints);
}

/**
 * Returns the skeleton that `file` defines, with the joint names and flip indices of `override` if it applies. Flip
 * indices in the file that swap nothing are ignored, because Roboflow and other tools write them for any skeleton,
 * but they are an error beside the file's own left and right names.
 */
export function resolveJointNames(
  annotated: AnnotatedSkeleton,
  override: SkeletonOverride | undefined,
  file: string,
): Skeleton {
  const jointCount = annotated.joints.length;
  const isPlaceholderMirror = annotated.mirror?.length === jointCount && isIdentityPermutation(annotated.mirror);
  const fileMirror = isPlaceholderMirror ? undefined : annotated.mirror;
  if (!override || !shouldReplaceJoints(annotated.joints, override)) {
    if (annotated.mirror) validateFlipIndices(annotated.joints, annotated.mirror, file);
    return makeSkeleton({ ...annotated, mirror: fileMirror, legacyMirror: annotated.mirror ?? undefined }, file);
  }
  const { joints } = override;
  if (joints.length !== jointCount) {
    throw new UserError(
      `${file}: has ${jointCount} joints, but the skeleton has ${joints.length}. ` +
        "Pass --skeleton with one name for each joint, in the file's order.",
    );
  }
  // Flip indices that contradict the new names show that those are in another order than the file's joints.
  if (fileMirror) validateFlipIndices(joints, fileMirror, file);
  const limbs = annotated.limbs?.length ? annotated.limbs : override.limbs;
  const legacyMirror = annotated.mirror ?? toCardSkeleton(override, true).mirror;
  return makeSkeleton({ joints, mirror: override.mirror ?? fileMirror, limbs, legacyMirror }, file);
}

function findMissingJoints(required: Skeleton, available: Skeleton): string[] {
  const jointIndices = findJointIndices(required.joints, available.joints);
  return required.joints.filter((_, index) => jointIndices[index] < 0);
}

export function throwMissingJoints(missingJoints: readonly string[], available: Skeleton, sourceName: string): never {
  throw new UserError(
    `${sourceName} has no joint named ${formatTruncatedList(missingJoints, MAX_LISTED_JOINTS)}. ` +
      `Its joints are ${formatTruncatedList(available.joints, MAX_LISTED_JOINTS)}. ` +
      "Use a model with the dataset's joints, or pass --skeleton to name unnamed joints.",
  );
}

/**
 * Returns the index in `available` of each joint of `required`, and throws if any is missing. `sourceName` is the
 * model or dataset that `available` belongs to, for the error message.
 */
export function matchJoints(required: Skeleton, available: Skeleton, sourceName: string): number[] {
  const missingJoints = findMissingJoints(required, available);
  if (missingJoints.length > 0) throwMissingJoints(missingJoints, available, sourceName);
  return findJointIndices(required.joints, available.joints);
}

/** Throws if a teacher has none of the student's joints, and logs the missing joints if it has only some. */
export function assertHasCommonJoints(
  student: Skeleton,
  teacher: Skeleton,
  teacherName: string,
  notify: JobEventListener,
): void {
  const missingJoints = findMissingJoints(student, teacher);
  if (missingJoints.length === student.joints.length) throwMissingJoints(missingJoints, teacher, teacherName);
  if (missingJoints.length === 0) return;
  const names = formatTruncatedList(missingJoints, MAX_LISTED_JOINTS);
  notify(createNoteEvent(`${teacherName} has no ${names}, so only the other joints are distilled from it.`));
}

/** Logs why horizontal flips are disabled, if the skeleton has no flip indices. */
export function logFlipSupport({ joints, mirror }: Skeleton, notify: JobEventListener): void {
  if (mirror) return;
  const flipIndices = inferFlippedJoints(joints);
  const unknownJoints = joints.filter((_, joint) => flipIndices[joint] < 0);
  const reason =
    unknownJoints.length > 0
      ? `the opposite joint of ${formatTruncatedList(unknownJoints)} is unknown`
      : "the skeleton has no left/right joint pairs";
  const fix = 'To enable it, pass --skeleton a file with "joints" and "mirror", each joint\'s index after a flip.';
  notify(createNoteEvent(`Horizontal flip is disabled: ${reason}. ${fix}`));
}
