import { median } from "../core/math.js";

/**
 * Returns the median duration of `step` in milliseconds. It runs `step` at least `minRunCount` times, and then until
 * `durationMs` has elapsed or it has run `maxRunCount` times.
 */
export async function measureMedianMs(
  step: () => Promise<unknown>,
  durationMs: number,
  { minRunCount = 3, maxRunCount = Infinity } = {},
): Promise<number> {
  const timesMs: number[] = [];
  const deadlineMs = performance.now() + durationMs;
  while (timesMs.length < minRunCount || (performance.now() < deadlineMs && timesMs.length < maxRunCount)) {
    const startMs = performance.now();
    await step();
    timesMs.push(performance.now() - startMs);
  }
  return median(timesMs);
}
