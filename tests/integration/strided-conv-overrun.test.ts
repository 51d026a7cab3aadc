import { expect, test, vi } from "vitest";
import { train } from "../../dist/api/index.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { createTempDirectory } from "../support/temp-directory.js";

// Regression test for the buffer overrun in oneDNN that `needsExplicitStride` avoids.
test("a 4-channel network trains when the batch size is not a multiple of the thread count", async () => {
  vi.stubEnv("OMP_NUM_THREADS", "2");
  const data = createTempDirectory();
  await writeSyntheticActionDataset(data, { train: 6, validation: 0, test: 6 }, { size: 32, frames: 2 });
  const recipe = { model: "edgenet-w4", size: 24, frames: 2, stride: 1, batch: 7, holdOut: 0, steps: 4 };
  expect(await train("action", { data, out: createTempDirectory(), ...recipe })).toMatchObject({ steps: 4 });
});
