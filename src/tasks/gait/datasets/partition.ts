import * as z from "zod";
import { compareNatural } from "../../../core/collections.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { clamp } from "../../../core/math.js";
import { validateWithSchema } from "../../../core/validate.js";
import { selectStableSubset } from "../../../data/holdout.js";
import { selectHoldoutGroups } from "../../../data/splits.js";
import { readJson } from "../../../formats/text.js";
import type { Partition } from "./dataset.js";

/** Identification within a split requires at least two subjects. */
const MIN_SUBJECTS_PER_SPLIT = 2;

// A JSON number is rejected because it does not distinguish the directory "7" from "007".
const subjectIdSchema = z
  .string('expected a quoted subject ID that matches its directory name, such as "007"')
  .trim()
  .min(1, "expected a non-empty subject ID");
const subjectIdListSchema = z.array(subjectIdSchema).transform((subjectIds) => [...new Set(subjectIds)]);
const partitionFileSchema = z.strictObject({
  TRAIN_SET: subjectIdListSchema,
  VALIDATION_SET: subjectIdListSchema.default([]),
  TEST_SET: subjectIdListSchema,
  PROBE_SET: subjectIdListSchema.optional(),
  GALLERY_SET: subjectIdListSchema.optional(),
});

function assertDisjointSets(path: string, sets: Readonly<Record<string, readonly string[]>>, noun = "subject"): void {
  const entries = Object.entries(sets);
  for (const [index, [setName, subjectIds]] of entries.entries()) {
    const members = new Set(subjectIds);
    for (const [otherSetName, otherSubjectIds] of entries.slice(index + 1)) {
      const commonIds = otherSubjectIds.filter((subjectId) => members.has(subjectId));
      if (commonIds.length === 0) continue;
      throw new UserError(
        `${path}: ${setName} and ${otherSetName} both contain ${formatTruncatedList(commonIds)}. ` +
          `List each ${noun} in only one set.`,
      );
    }
  }
}

/** Reads a partition file in OpenGait's format, extended with an optional VALIDATION_SET. */
export async function readPartition(path: string): Promise<Partition> {
  const {
    PROBE_SET: probes,
    GALLERY_SET: gallery,
    ...sets
  } = validateWithSchema(partitionFileSchema, await readJson(path), path);
  assertDisjointSets(path, sets);
  assertDisjointSets(path, { PROBE_SET: probes ?? [], GALLERY_SET: gallery ?? [] }, "sequence");
  const partition = { train: sets.TRAIN_SET, validation: sets.VALIDATION_SET, test: sets.TEST_SET };
  return { ...partition, ...(probes?.length && { probes }), ...(gallery?.length && { gallery }) };
}

/** Serializes a partition in the format that both `readPartition` and OpenGait read. */
export function formatPartitionJson({ train, validation, test, probes, gallery }: Partition): string {
  const sets = {
    TRAIN_SET: train,
    VALIDATION_SET: validation.length > 0 ? validation : undefined,
    TEST_SET: test,
    PROBE_SET: probes,
    GALLERY_SET: gallery,
  };
  return `${JSON.stringify(sets, null, 2)}\n`;
}

/** Validation on fewer subjects is close to chance. A holdout also leaves at least this many for training. */
export const MIN_VALIDATION_SUBJECTS = 3;

/**
 * Assigns `testFraction` of the subjects to the test split, clamped so that each split has at least two.
 * The result depends only on the set of subject IDs. `isLegacy` selects split version 1, which added subjects reshuffle.
 */
export function splitSubjects(subjectIds: readonly string[], testFraction: number, isLegacy = false): Partition {
  // The lexicographic sort breaks ties between IDs that are equal in natural order, such as "7" and "007".
  const sortedIds = [...new Set(subjectIds)].sort().sort(compareNatural);
  const subjectCount = sortedIds.length;
  if (subjectCount < 2 * MIN_SUBJECTS_PER_SPLIT) {
    throw new UserError(
      `Gait recognition requires at least ${MIN_SUBJECTS_PER_SPLIT} training subjects and ${MIN_SUBJECTS_PER_SPLIT} ` +
        `test subjects, but the dataset has ${subjectCount} in total. Add more subjects.`,
    );
  }
  const limits = { minCount: MIN_SUBJECTS_PER_SPLIT, maxCount: subjectCount - MIN_SUBJECTS_PER_SPLIT };
  const expectedTestCount = clamp(Math.round(testFraction * subjectCount), limits.minCount, limits.maxCount);
  // The size of a stable subset varies, so it must not exceed its expected size at the cost of the validation split.
  const maxTestCount = Math.max(expectedTestCount, subjectCount - 2 * MIN_VALIDATION_SUBJECTS);
  const testIds = isLegacy
    ? selectHoldoutGroups(sortedIds, expectedTestCount / subjectCount)
    : selectStableSubset(sortedIds, testFraction, "test", { ...limits, maxCount: maxTestCount });
  return {
    train: sortedIds.filter((subjectId) => !testIds.has(subjectId)),
    validation: [],
    test: sortedIds.filter((subjectId) => testIds.has(subjectId)),
  };
}
