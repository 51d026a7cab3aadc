import { computeArea, intersectRectangles, type Rectangle } from "../../core/geometry.js";

/** Computes the intersection over union (IoU) of two rectangles. */
export function computeIou(a: Rectangle, b: Rectangle): number {
  const intersectionArea = computeArea(intersectRectangles(a, b));
  return intersectionArea / (computeArea(a) + computeArea(b) - intersectionArea);
}

/**
 * Greedy non-maximum suppression (NMS). `candidates` must be sorted by descending priority. A candidate is suppressed
 * if `isDuplicate` holds between it and one that was selected earlier.
 */
export function applyNms<T>(candidates: readonly T[], isDuplicate: (a: T, b: T) => boolean): T[] {
  const selected: T[] = [];
  for (const candidate of candidates) {
    if (!selected.some((earlier) => isDuplicate(candidate, earlier))) selected.push(candidate);
  }
  return selected;
}

/** Greedy association by descending IoU. Returns an index into `trackBoxes` for each detection, or −1 if unmatched. */
export function matchBoxesByIou(
  detections: readonly Rectangle[],
  trackBoxes: readonly Rectangle[],
  minIou: number,
): number[] {
  const pairs = detections
    .flatMap((detection, detectionIndex) =>
      trackBoxes.map((trackBox, trackIndex) => ({ detectionIndex, trackIndex, iou: computeIou(detection, trackBox) })),
    )
    .filter(({ iou }) => iou >= minIou)
    .sort((a, b) => b.iou - a.iou);
  const matches = detections.map(() => -1);
  for (const { detectionIndex, trackIndex } of pairs) {
    if (matches[detectionIndex] < 0 && !matches.includes(trackIndex)) matches[detectionIndex] = trackIndex;
  }
  return matches;
}
