// Selects the joints on which a model is scored.

import { formatSuggestion, formatTruncatedList, UserError } from "../../../core/errors.js";
import { isPathLike } from "../../../formats/files.js";
import { readModelCard } from "../../../models/model-file.js";
import { assertSourcesExist, resolveModelFile } from "../../../models/model-paths.js";
import { isHubName } from "../../../platform/hub.js";
import { findJointIndices, SKELETONS, type Skeleton } from "../../../runtime/pose/skeleton.js";
import { resolveSkeleton } from "../datasets/skeletons.js";

/** Joint names, or what has the joints: a built-in skeleton's name, a skeleton file, or a model. */
export type JointsOption = string | readonly string[];

/** Returns the entries of `joints` that are also in `otherJoints`. */
export function intersectJoints(joints: readonly string[], otherJoints: readonly string[]): string[] {
  const indices = findJointIndices(joints, otherJoints);
  return joints.filter((_, joint) => indices[joint] >= 0);
}

async function readSourceJoints(source: string): Promise<readonly string[]> {
  if (!isHubName(source) && (!isPathLike(source) || /\.(ya?ml|json)$/i.test(source))) {
    return ((await resolveSkeleton(source)) as Skeleton).joints;
  }
  await assertSourcesExist([source]);
  const card = await readModelCard(await resolveModelFile(source));
  if (card?.task === "pose") return card.skeleton.joints;
  throw new UserError(`--joints ${source} is not a pose model with a card. Pass such a model, or a list of joints.`);
}

function selectNamedJoints(names: readonly string[], { joints }: Skeleton): string[] {
  const unknownName = names[findJointIndices(names, joints).indexOf(-1)];
  if (unknownName === undefined) return intersectJoints(joints, names);
  throw new UserError(`--joints: the data has no joint "${unknownName}". ${formatSuggestion(unknownName, joints)}`);
}

/**
 * Returns the joints of the data's `skeleton` that `option` selects and that the model has. A list of names is exact,
 * so it is an error if the data or the model lacks one.
 */
export async function resolveScoredJoints(
  option: JointsOption | undefined,
  skeleton: Skeleton,
  modelSkeleton: Skeleton,
): Promise<string[] | undefined> {
  if (option === undefined) return undefined;
  const isSource = typeof option === "string" && !skeleton.joints.includes(option);
  if (isSource && (isHubName(option) || isPathLike(option) || Object.hasOwn(SKELETONS, option.toLowerCase()))) {
    const sourceJoints = await readSourceJoints(option);
    const joints = intersectJoints(intersectJoints(skeleton.joints, sourceJoints), modelSkeleton.joints);
    if (joints.length > 0) return joints;
    throw new UserError(
      `--joints ${option} has no joint that both the data and the model have. Its joints are ${formatTruncatedList(sourceJoints)}.`,
    );
  }
  const joints = selectNamedJoints([option].flat(), skeleton);
  const missingJoint = joints[findJointIndices(joints, modelSkeleton.joints).indexOf(-1)];
  if (missingJoint === undefined) return joints;
  throw new UserError(`--joints: the model has no joint "${missingJoint}". Remove it from the list.`);
}
