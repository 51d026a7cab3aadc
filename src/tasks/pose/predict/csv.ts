// Writes the keypoints and angles that `predict` estimated as one CSV table.

import { chunk } from "../../../core/collections.js";
import { writeAtomically } from "../../../formats/files.js";
import { BYTE_ORDER_MARK, formatCsvRows } from "../../../report/tables.js";
import { listAngles } from "../../../runtime/pose/angles.js";
import type { Person } from "../../../runtime/pose/estimator.js";
import type { InputPredictions } from "../datasets/predictions.js";

const ROWS_PER_CHUNK = 1000;

export interface TimedPredictions {
  readonly prediction: InputPredictions;
  /** For a video: the timestamp of each frame, in seconds. */
  readonly frameTimes?: readonly number[];
}

const roundTo = (value: number | undefined, digitCount: number): number | undefined =>
  value && Number(value.toFixed(digitCount));

function listPersonCells({ keypoints, angles, angleScores }: Person<string>, angleNames: readonly string[]): unknown[] {
  return [
    ...keypoints.flatMap(({ x, y, score }) => [roundTo(x, 2), roundTo(y, 2), roundTo(score, 3)]),
    ...angleNames.flatMap((name) => [roundTo(angles[name], 2), roundTo(angleScores[name], 3)]),
  ];
}

/** Writes a row for each person in each frame. A frame without people has one row, whose pose cells are empty. */
export function writeKeypointCsv(
  path: string,
  inputs: readonly TimedPredictions[],
  joints: readonly string[],
): Promise<void> {
  const angleNames = listAngles(joints).map(({ name }) => name);
  const poseHeadings = [
    ...joints.flatMap((joint) => [`${joint}_x`, `${joint}_y`, `${joint}_score`]),
    ...angleNames.flatMap((name) => [`${name}_angle`, `${name}_angle_score`]),
  ];
  const headings = ["input", "frame", "time", "id", "score", ...poseHeadings];
  const chunks = inputs.flatMap(({ prediction: { input, people }, frameTimes }) => {
    const peopleByFrame = Map.groupBy(people, ({ frame }) => frame);
    // Each entry is a frame's index and time. An image has neither.
    const frames: number[][] = frameTimes ? [...frameTimes.entries()] : [[]];
    const listRows = ([frame, time]: number[]): unknown[][] => {
      const frameCells = [input, frame, roundTo(time, 6)];
      const rows = peopleByFrame
        .get(frame)
        ?.map((person, index) => [
          ...frameCells,
          person.id ?? index + 1,
          roundTo(person.score, 3),
          ...listPersonCells(person, angleNames),
        ]);
      return rows ?? [headings.map((_, column) => frameCells[column])];
    };
    return chunk(frames, ROWS_PER_CHUNK).map((chunkFrames) => formatCsvRows(chunkFrames.flatMap(listRows)));
  });
  return writeAtomically(path, [BYTE_ORDER_MARK + formatCsvRows([headings]), ...chunks]);
}
