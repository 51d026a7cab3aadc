// Reads DeepLabCut's labeled-data/VIDEO/CollectedData_SCORER.csv files, of single- and multi-animal projects.

import { existsSync } from "node:fs";
import { basename, dirname, join, parse } from "node:path";
import Papa from "papaparse";
import { UserError } from "../../../../core/errors.js";
import type { Point } from "../../../../core/geometry.js";
import { listFiles } from "../../../../formats/directories.js";
import { normalizeSeparators } from "../../../../formats/files.js";
import { normalizeLineEndings, readText } from "../../../../formats/text.js";
import type { PoseSource, ReaderOptions } from "../dataset.js";
import { resolveAnnotationPath } from "../files.js";
import { createToolSource, type ToolImage } from "./source.js";

/** The columns of one individual's joint. */
interface JointColumns {
  readonly individual: string;
  readonly joint: string;
  /** The index of the x column, which the y column follows. */
  readonly xIndex: number;
}

/** In a multi-animal project, this individual has the "unique body parts": landmarks that belong to no animal. */
const LANDMARK_INDIVIDUAL = "single";
const ANIMAL_CATEGORY = "animal";
const HEADER_NAMES = ["scorer", "individuals", "bodyparts", "coords"];

/** Parses the header, whose rows are named by their first cell. Returns undefined for another kind of table. */
function parseColumns(rows: readonly string[][], file: string): JointColumns[] | undefined {
  const [, individuals, bodyparts, coords] = HEADER_NAMES.map((name) =>
    rows.find(([first]) => first.toLowerCase() === name),
  );
  if (!bodyparts || !coords) return undefined;
  const axes = coords.map((cell) => cell.toLowerCase());
  if (axes.includes("likelihood")) {
    throw new UserError(`${file}: these are predictions, not labels. Pass a project's labeled-data directory.`);
  }
  const columns = axes.flatMap((axis, xIndex) =>
    axis === "x" ? { individual: individuals?.[xIndex] ?? "", joint: bodyparts[xIndex], xIndex } : [],
  );
  const isPaired = ({ joint, xIndex }: JointColumns): boolean =>
    Boolean(joint) && axes[xIndex + 1] === "y" && bodyparts[xIndex + 1] === joint;
  const distinctCount = new Set(columns.map(({ individual, joint }) => `${individual}\n${joint}`)).size;
  if (columns.length > 0 && columns.every(isPaired) && 2 * distinctCount === axes.slice(1).filter(Boolean).length)
    return columns;
  throw new UserError(`${file}: each body part must have one x column, followed by its y column. Correct the header.`);
}

function parseCoordinate(cell: string, location: string): number {
  if (/^(nan)?$/i.test(cell)) return Number.NaN;
  // A spreadsheet may have saved the file with decimal commas.
  const value = Number(cell.replace(",", "."));
  if (Number.isFinite(value)) return value;
  throw new UserError(
    `${location}: "${cell}" is not a number. Correct it, or clear the cell if the joint is unlabelled.`,
  );
}

function parsePoint(cells: readonly string[], { joint, xIndex }: JointColumns, location: string): Point | null {
  const [x, y] = [xIndex, xIndex + 1].map((index) => parseCoordinate(cells[index], location));
  if (Number.isNaN(x) === Number.isNaN(y)) return Number.isNaN(x) ? null : { x, y };
  throw new UserError(`${location}: ${joint} has only one coordinate. Provide both, or neither.`);
}

/** Parses one image's row. Its path is in one cell, or since DeepLabCut 2.2 in three, and the image is beside `file`. */
function parseRow(
  cells: readonly string[],
  columns: readonly JointColumns[],
  file: string,
  location: string,
): ToolImage {
  const expectedCount = columns[columns.length - 1].xIndex + 2;
  if (cells.length < expectedCount || cells.slice(expectedCount).some(Boolean)) {
    throw new UserError(
      `${location}: has ${cells.length} cells, expected ${expectedCount}. Provide one for each column.`,
    );
  }
  const directory = dirname(file);
  const name = basename(normalizeSeparators(cells[columns[0].xIndex - 1]));
  const instances = [...Map.groupBy(columns, ({ individual }) => individual)].map(([individual, jointColumns]) => ({
    category: individual === LANDMARK_INDIVIDUAL ? LANDMARK_INDIVIDUAL : ANIMAL_CATEGORY,
    points: new Map(jointColumns.map((column) => [column.joint, parsePoint(cells, column, location)])),
  }));
  return {
    // Frames of different videos have the same names.
    id: `${basename(directory)}/${parse(name).name}`,
    image: resolveAnnotationPath(directory, name),
    subset: "",
    instances: instances.filter(({ points }) => points.values().some(Boolean)),
  };
}

async function readLabelFile(file: string): Promise<ToolImage[] | undefined> {
  const text = normalizeLineEndings(await readText(file));
  const delimiter = /^\W*bodyparts"? *([;\t|])/im.exec(text)?.[1] ?? ",";
  const rows = Papa.parse<string[]>(text, { delimiter }).data.map((cells) => cells.map((cell) => cell.trim()));
  const columns = parseColumns(rows, file);
  if (!columns) return undefined;
  const headerEnd = rows.findIndex(([first]) => first.toLowerCase() === "coords");
  return rows.flatMap((cells, index) =>
    index > headerEnd && cells.some(Boolean) ? parseRow(cells, columns, file, `${file}, row ${index + 1}`) : [],
  );
}

/** Lists the label files of a project, of its labeled-data directory or of one video's directory. */
export async function listDeepLabCutFiles(directory: string): Promise<string[]> {
  const isInLabelDirectory = [directory, dirname(directory)].some((path) => basename(path) === "labeled-data");
  const root = isInLabelDirectory ? directory : join(directory, "labeled-data");
  const files = existsSync(root) ? await listFiles(root, (name) => /^CollectedData.*\.(csv|h5)$/.test(name)) : [];
  const csvFiles = new Set(files.filter((file) => file.endsWith(".csv")));
  const unconvertedFile = files.find((file) => !csvFiles.has(file.replace(/\.h5$/, ".csv")));
  if (!unconvertedFile) return [...csvFiles];
  throw new UserError(
    `${unconvertedFile}: has no CSV copy, and HDF5 is not read. Save this video's labels again in DeepLabCut.`,
  );
}

/** Loads DeepLabCut's CSV `files` as one training split. Returns undefined if they are other tables. */
export async function loadDeepLabCutSource(
  files: readonly string[],
  options: ReaderOptions,
): Promise<PoseSource | undefined> {
  const imagesByFile = new Map<string, ToolImage[]>();
  for (const file of files) {
    const images = await readLabelFile(file);
    if (images) imagesByFile.set(file, images);
    else if (basename(file).startsWith("CollectedData")) {
      throw new UserError(`${file}: has no "bodyparts" and "coords" header rows. Save the labels again in DeepLabCut.`);
    }
  }
  return createToolSource({ layout: "DeepLabCut", imagesByFile, findSplit: () => "train" }, options);
}
