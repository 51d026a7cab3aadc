import type { PoseCard } from "../../../core/card.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import type { NamedModel } from "../../../models/model-file.js";
import { findJointIndices, inferFlippedJoints, type Skeleton } from "../../../runtime/pose/skeleton.js";

type SkeletonSource = Pick<Skeleton, "joints" | "mirror" | "limbs">;

/** Returns the joints of `skeleton` that `joints` lacks. */
export function listOtherJoints(skeleton: Pick<Skeleton, "joints">, joints: readonly string[]): string[] {
  const indices = findJointIndices(skeleton.joints, joints);
  return skeleton.joints.filter((_, joint) => indices[joint] < 0);
}

/**
 * Returns the joints of `base`, followed by those of `others` that it lacks. A joint's flip index comes from the first
 * skeleton that has one for it, and otherwise from its name.
 */
function mergeSkeletons(base: SkeletonSource, others: readonly SkeletonSource[]): Skeleton {
  const joints = [...base.joints];
  for (const other of others) joints.push(...listOtherJoints(other, joints));
  const flipIndices = inferFlippedJoints(joints);
  const limbsByKey = new Map<string, readonly [number, number]>();
  for (const skeleton of [base, ...others].toReversed()) {
    const indices = findJointIndices(skeleton.joints, joints);
    for (const [joint, flipIndex] of skeleton.mirror?.entries() ?? []) flipIndices[indices[joint]] = indices[flipIndex];
    for (const [from, to] of skeleton.limbs) {
      const limb = [indices[from], indices[to]] as const;
      const isIncluded = skeleton === base || Math.max(...limb) >= base.joints.length;
      if (isIncluded) limbsByKey.set(String(limb.toSorted()), limb);
    }
  }
  const canFlip = flipIndices.every((flipIndex, joint) => flipIndices[flipIndex] === joint);
  const hasPairs = flipIndices.some((flipIndex, joint) => flipIndex !== joint);
  return { joints, mirror: canFlip && (hasPairs || base.mirror) ? flipIndices : null, limbs: [...limbsByKey.values()] };
}

/** Returns the skeleton of `base` with the joints that only `datasets` have. */
export function extendSkeleton(
  { card, path }: NamedModel<PoseCard>,
  datasets: readonly { readonly skeleton: Skeleton }[],
): Skeleton {
  const skeletons = datasets.map((dataset) => dataset.skeleton);
  const skeleton = mergeSkeletons(card.skeleton, skeletons);
  if (skeleton.joints.length > card.skeleton.joints.length) return skeleton;
  throw new UserError(
    `${path} already has every joint of --data, so there is none to add. ` +
      "To improve its joints, pass it to `lissom train pose` as --init.",
  );
}

/** Returns the skeleton for fine-tuning the extended model `init`, whose stored graph fixes the joints and their order. */
export function getFineTuningSkeleton({ card, path }: NamedModel<PoseCard>, dataSkeleton: Skeleton): Skeleton {
  const differentJoints = [
    ...listOtherJoints(card.skeleton, dataSkeleton.joints),
    ...listOtherJoints(dataSkeleton, card.skeleton.joints),
  ];
  if (differentJoints.length === 0) return card.skeleton;
  throw new UserError(
    `--init ${path} is an extended model, so the first --data must have the same joints, but only one of them has ` +
      `${formatTruncatedList(differentJoints)}. Label all its joints, or run \`lissom extend\` on the original model.`,
  );
}
