import { describe, expect, onTestFinished, test, vi } from "vitest";
import { formatPredictions } from "../../src/cli/format-predictions.js";
import { DEFAULT_POSE_MODEL, resolveModelFile } from "../../src/models/model-paths.js";
import { createVideoSequenceReader } from "../../src/tasks/gait/predict/inputs.js";
import { DEFAULT_DETECTOR, openDetector } from "../../src/tasks/pose/predict/boxes.js";
import { startMockHub } from "../support/hub.js";
import { createTempDirectory } from "../support/temp-directory.js";

const ignoreEvent = () => {};

test.each([
  [
    "detector",
    () => openDetector(DEFAULT_DETECTOR, ignoreEvent),
    /default person detector.*not found.*\n.*--detector none/,
  ],
  ["teacher", () => resolveModelFile(DEFAULT_POSE_MODEL), /default pose model.*not found.*\n.*--teacher/],
  [
    "segmenter",
    () => createVideoSequenceReader("silhouette", "hf:a/b", ignoreEvent),
    /segmenter.*not found.*\n.*omit --segmenter/,
  ],
])("the error for a %s that is missing from the Hub suggests an alternative", async (_, open, message) => {
  onTestFinished(() => void vi.unstubAllEnvs());
  vi.stubEnv("HF_ENDPOINT", await startMockHub(createTempDirectory(), []));
  vi.stubEnv("HF_TOKEN", "");
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  await expect(open()).rejects.toThrow(message);
});

describe("formatPredictions", () => {
  test("merges consecutive windows of one class into non-overlapping segments", () => {
    const timeline = [
      { name: "squat", start: 0, end: 2, score: 0.9 },
      { name: "squat", start: 2, end: 4, score: 0.7 },
      { name: "lunge", start: 4, end: 6, score: 0.6 },
      { name: "squat", start: 5, end: 7, score: 0.5 },
    ];
    const text = formatPredictions({ results: [{ input: "a.mp4", classes: [timeline[0]], timeline }] });
    const rows = text.split("\n").slice(2);
    expect(rows.map((row) => row.replace(/ +/g, " "))).toEqual([
      "squat 0.00 4.00 0.80",
      "lunge 4.00 6.00 0.60",
      "squat 6.00 7.00 0.50",
    ]);
  });

  test.each([
    [[0.1, 0.3], /^a.jpg → b.png$/],
    [[0.1], /\nNo joint scores 0.2 or more/],
    [[], /\nNo person detected/],
  ])("explains an overlay only if it is empty, for keypoint scores %j", (scores, text) => {
    const people = scores.map((score) => ({ keypoints: [{ score }] }));
    expect(formatPredictions({ results: [{ input: "a.jpg", drawing: "b.png", people }] })).toMatch(text);
  });
});
