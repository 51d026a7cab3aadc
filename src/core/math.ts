export { clamp, mean, median, sum } from "es-toolkit/math";

export function range(count: number): number[] {
  return Array.from({ length: count }, (_, index) => index);
}

/** Computes the percentage of `values` that are at most `limit`. */
export function computePercentAtMost(values: readonly number[], limit: number): number {
  return (100 * values.reduce((count, value) => count + Number(value <= limit), 0)) / values.length;
}
