import { expect, onTestFinished, test, vi } from "vitest";
import { runBenchmark } from "../../src/experiments/benchmark.js";
import { POSE_TASK } from "../../src/tasks/pose/task.js";
import { measureInterleavedMs } from "../../src/train/benchmark.js";
import { Trainer } from "../../src/train/trainer.js";

const { recipe, student } = POSE_TASK.getBenchmarkConfig("cpu");

test.each(["distill", "student"])("runBenchmark with job %s times the student's training steps", async (job) => {
  const studentCard = { ...student, architecture: "hourglass-1x16" };
  const teacherCard = { ...student, architecture: "hourglass-2x16" };
  vi.spyOn(POSE_TASK, "getBenchmarkConfig").mockReturnValue({ recipe, student: studentCard, teacher: teacherCard });
  const trainStep = vi.spyOn(Trainer.prototype, "trainStep");
  onTestFinished(() => void vi.restoreAllMocks());
  const result = await runBenchmark({ target: { task: "pose" }, job, batch: 1, device: "cpu", precision: "float32" });
  expect(result).toMatchObject({ job, batch: 1, model: "hourglass-1x16" });
  expect(result.teacherPrecision).toBe(job === "distill" ? "float32" : undefined);
  expect(result.samplesPerSecond).toBeCloseTo(1000 / result.stepMs);
  for (const value of [result.stepMs, result.firstStepSeconds, result.peakMb]) expect(value).toBeGreaterThan(0);
  expect(trainStep).toHaveBeenCalledTimes(12);
});

test("measureInterleavedMs is unaffected by a load that lasts for half of the measurement", async () => {
  let clockMs = 0;
  let callCount = 0;
  vi.spyOn(performance, "now").mockImplementation(() => clockMs);
  onTestFinished(() => void vi.restoreAllMocks());
  const createStep = (durationMs) => async () => {
    clockMs += durationMs * (callCount++ < 12 ? 50 : 1);
  };
  expect(await measureInterleavedMs([createStep(1), createStep(10)])).toEqual([1, 10]);
});
