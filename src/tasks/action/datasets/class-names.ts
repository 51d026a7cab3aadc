// Matches class names between models and datasets, and maps annotation labels to class names.

import { basename, dirname } from "node:path";
import type { ActionCard } from "../../../core/card.js";
import { formatSuggestion, formatTruncatedList, UserError } from "../../../core/errors.js";
import type { SplitName } from "../../../data/splits.js";
import { areDistinct, type ClassFile, normalizeName } from "./class-file.js";
import type { AnnotationEntry } from "./dataset.js";

/** Returns the normalized `name` without spaces, underscores and hyphens. */
function toMatchKey(name: string): string {
  return normalizeName(name).replace(/[\s_-]/g, "");
}

/** Returns the index of each of `names` in `classes`, or −1. Without an exact match, "PushUps" matches "push ups". */
export function findClassIndices(names: readonly string[], classes: readonly string[]): number[] {
  const indexByName = new Map(classes.map((name, index) => [name, index]));
  const indexByMatchKey = new Map(classes.map((name, index) => [toMatchKey(name), index]));
  return names.map((name) => indexByName.get(name) ?? indexByMatchKey.get(toMatchKey(name)) ?? -1);
}

/** Like `findClassIndices`, but throws if a name is missing. The error message starts with `modelName`. */
export function resolveClassIndices(names: readonly string[], classes: readonly string[], modelName: string): number[] {
  const indices = findClassIndices(names, classes);
  const missingNames = names.filter((_, index) => indices[index] < 0);
  if (missingNames.length === 0) return indices;
  throw new UserError(
    `${modelName} has no class ${formatTruncatedList(missingNames)}. Its classes are ${formatTruncatedList(classes)}. ` +
      "Rename the dataset's classes, or set an imported model's class names with `import --classes`.",
  );
}

/** Returns the teacher's index of each student class, or undefined if the teacher lacks any of them. */
export function findTeacherClassIndices(teacher: ActionCard, student: ActionCard): number[] | undefined {
  const indices = findClassIndices(student.classes, teacher.classes);
  return indices.includes(-1) ? undefined : indices;
}

/** Maps the labels of an annotation file to class names. */
interface LabelMap {
  readonly classOrder: readonly string[];
  readonly findClassName: (label: string) => string | undefined;
}

/** Accepts scientific notation, because NumPy writes 1 as "1.0e+00". */
const isIntegerLabel = (label: string): boolean => /^\d[\d.e+]*$/i.test(label) && Number.isInteger(Number(label));
const getDirectoryName = ({ path }: AnnotationEntry): string => basename(dirname(path)).normalize();

/** Infers whether the integer labels of `entries` index the lines of the class file from 0 or from 1. */
function inferIndexBase(entries: readonly AnnotationEntry[], { path, names }: ClassFile): 0 | 1 {
  const labels = new Set(entries.map(({ label }) => Number(label)));
  const matchesDirectories = (base: number): boolean =>
    entries.every((entry) => names[Number(entry.label) - base] === getDirectoryName(entry));
  if (labels.has(0) || matchesDirectories(0)) return 0;
  if (labels.has(names.length) || matchesDirectories(1)) return 1;
  throw new UserError(
    `${path}: no clip has the label 0 or ${names.length}, so labels could count from 0 or from 1. ` +
      `Write each class's number before its name, as in "1 ${names[0]}".`,
  );
}

function createClassFileLabelMap(entries: readonly AnnotationEntry[], classFile: ClassFile): LabelMap {
  const { names, ids } = classFile;
  const namesByKey = new Map(names.map((name) => [normalizeName(name), name]));
  const hasIntegerLabels = entries.length > 0 && entries.every(({ label }) => isIntegerLabel(label));
  if (!hasIntegerLabels || entries.every(({ label }) => namesByKey.has(label))) {
    const duplicates = new Set(classFile.renamedDuplicates);
    const classOrder = names.filter((name) => !duplicates.has(name));
    return { classOrder, findClassName: (label) => namesByKey.get(normalizeName(label)) };
  }
  const base = ids ? 0 : inferIndexBase(entries, classFile);
  const namesById = new Map(names.map((name, lineIndex) => [ids?.[lineIndex] ?? base + lineIndex, name]));
  return { classOrder: names, findClassName: (label) => namesById.get(Number(label)) };
}

/** Names each integer label after its clips' directory if labels and directories correspond one to one. */
function createIntegerLabelMap(entries: readonly AnnotationEntry[]): LabelMap {
  const entriesById = [...Map.groupBy(entries, ({ label }) => Number(label))].sort(([a], [b]) => a - b);
  const directories = entriesById.map(([, clips]) => [...new Set(clips.map(getDirectoryName))]);
  const hasClassDirectories =
    entriesById.length > 1 && directories.every(({ length }) => length === 1) && areDistinct(directories.flat());
  const namesById = new Map(
    entriesById.map(([id], index) => [id, hasClassDirectories ? directories[index][0] : String(id)]),
  );
  return { classOrder: [...namesById.values()], findClassName: (label) => namesById.get(Number(label)) };
}

/** Returns a function that maps each of `words` to the most frequent spelling with the same `normalizeName` result. */
export function createSpellingNormalizer(words: readonly string[]): (word: string) => string {
  const wordsByFrequency = [...Map.groupBy(words, (word) => word)]
    .sort(([, a], [, b]) => b.length - a.length)
    .map(([word]) => word);
  const canonicalSpellings = new Map<string, string>();
  for (const spellings of Map.groupBy(wordsByFrequency, normalizeName).values()) {
    for (const spelling of spellings) canonicalSpellings.set(spelling, spellings[0].normalize());
  }
  return (word) => canonicalSpellings.get(word) ?? word;
}

function createLabelMap(entries: readonly AnnotationEntry[], classFile: ClassFile | undefined): LabelMap {
  if (classFile) return createClassFileLabelMap(entries, classFile);
  const labels = entries.map(({ label }) => label);
  if (labels.every(isIntegerLabel)) return createIntegerLabelMap(entries);
  return { classOrder: [], findClassName: createSpellingNormalizer(labels) };
}

/** Returns the validation and test splits whose labels are withheld: blank, "-1" or "?", outside class directories. */
export function findUnlabelledSplits(
  entries: readonly AnnotationEntry[],
  classFile: ClassFile | undefined,
): SplitName[] {
  const candidates = [...Map.groupBy(entries, ({ split }) => split)].filter(
    ([split, splitEntries]) => split !== "train" && splitEntries.every(({ label }) => /^(-1|\?)?$/.test(label)),
  );
  const otherEntries = entries.filter((entry) => candidates.every(([split]) => split !== entry.split));
  if (candidates.length === 0 || otherEntries.length === 0) return [];
  const resolved = resolveEntryClasses(otherEntries, classFile);
  const classNames = new Set([...resolved.classOrder, ...resolved.entries.map(({ label }) => label)]);
  const hasClassDirectory = (entry: AnnotationEntry): boolean =>
    !entry.label && classNames.has(getDirectoryName(entry));
  return candidates.filter(([, splitEntries]) => !splitEntries.some(hasClassDirectory)).map(([split]) => split);
}

/** Replaces each entry's label with a class name. An entry without a label takes the name of its directory. */
export function resolveEntryClasses(
  entries: readonly AnnotationEntry[],
  classFile: ClassFile | undefined,
): { entries: AnnotationEntry[]; classOrder: readonly string[] } {
  const labelledEntries = entries.filter(({ label }) => label !== "");
  const { classOrder, findClassName } = createLabelMap(labelledEntries, classFile);
  const classNames = new Set([...classOrder, ...labelledEntries.map(({ label }) => findClassName(label))]);
  const resolveClassName = (entry: AnnotationEntry): string => {
    const { label, location } = entry;
    const name = label === "" ? getDirectoryName(entry) : findClassName(label);
    if (name !== undefined && (classNames.size === 0 || classNames.has(name))) return name;
    if (label === "") {
      throw new UserError(
        `${location}: the label is missing, and the directory "${name}" is not a class. Add a label.`,
      );
    }
    const hint = isIntegerLabel(label) ? "Fix the label, or add its class." : formatSuggestion(label, classOrder);
    throw new UserError(
      `${location}: "${label}" is not one of the ${classOrder.length} classes in ${classFile?.path}. ${hint}`,
    );
  };
  return { entries: entries.map((entry) => ({ ...entry, label: resolveClassName(entry) })), classOrder };
}
