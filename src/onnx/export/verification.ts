// Compares an exported model with the model that it was exported from.
import type { ModelCard, Predictor } from "../../core/card.js";
import { isSameShape, type NdArray } from "../../core/ndarray.js";

/**
 * The largest accepted relative `error` of the outputs, drop of the primary metric in percentage `points`, and
 * percentage of `disagreement` with the original. The last is larger, because it also counts the predictions that
 * change from wrong to right, or from wrong to wrong.
 */
export const EXPORT_TOLERANCES = {
  fp32: { error: 1e-4, points: 0.1, disagreement: 0.5 },
  fp16: { error: 1e-2, points: 0.5, disagreement: 2 },
  int8: { error: 0.2, points: 1, disagreement: 5 },
};

export type ExportPrecision = keyof typeof EXPORT_TOLERANCES;

/** Returns the drop of `metric`, in percentage points, at which an export in `precision` is rejected. */
export function getMaxMetricDrop(precision: ExportPrecision, metric: string): number {
  return EXPORT_TOLERANCES[precision][metric === "agreement" ? "disagreement" : "points"];
}

/** An export that has not been verified yet. */
export interface ExportCandidate {
  serialize(card: ModelCard): Uint8Array;
  /** The input batches on which the outputs are compared. */
  readonly batches: readonly NdArray[];
  /** `layers` counts the layers that can run in int8, and `floatLayers` counts those of them that stay in float. */
  readonly int8?: { readonly floatLayers: number; readonly layers: number };
}

/** Returns ‖actual − expected‖ / ‖expected‖ over the outputs of all `batches`, or infinity if the shapes differ. */
export async function computeRelativeError(
  reference: Predictor,
  exported: Predictor,
  batches: readonly NdArray[],
): Promise<number> {
  let squaredError = 0;
  let squaredNorm = 0;
  for (const pixels of batches) {
    const expected = await reference.run(pixels);
    const actual = await exported.run(pixels);
    if (!isSameShape(expected.shape, actual.shape)) return Number.POSITIVE_INFINITY;
    for (const [index, value] of expected.data.entries()) {
      squaredError += (actual.data[index] - value) ** 2;
      squaredNorm += value ** 2;
    }
  }
  return squaredError === 0 ? 0 : Math.sqrt(squaredError / squaredNorm);
}
