import { expect, test, vi } from "vitest";
import { createContentionMonitor } from "../../src/torch/contention.js";

test("threads stop spinning while they wait for cores, and start again afterwards", () => {
  let [timeMs, waitMs] = [0, 9000];
  using _clock = vi.spyOn(performance, "now").mockImplementation(() => timeMs);
  const setSpinTimeMs = vi.fn();
  const adapt = createContentionMonitor(() => waitMs, setSpinTimeMs);
  for (const [elapsedMs, waitedMs] of [
    [1000, 50],
    [100, 100],
    [900, 400],
    [1000, 100],
  ]) {
    timeMs += elapsedMs;
    waitMs += waitedMs;
    adapt();
  }
  expect(setSpinTimeMs.mock.calls.flat()).toEqual([200, 0, 200]);
});
