import { expect, test } from "vitest";
import { selectCalibrationSource, selectReportedSplit } from "../../src/data/splits.js";

/** Creates candidates whose splits are their own names. Of the optional splits, only `availableSplits` exist. */
function createCandidates(availableSplits) {
  const createLoader = (name) => () => (availableSplits.includes(name) ? name : undefined);
  return {
    hasTestSplit: availableSplits.includes("test"),
    loadTest: createLoader("test"),
    loadValidation: createLoader("validation"),
    loadHoldout: createLoader("holdout"),
    loadTraining: () => "training",
    loadAll: () => "all",
  };
}

test.each([
  [["test", "validation", "holdout"], "test", "validation"],
  [["test", "holdout"], "test", "holdout"],
  [["test"], "test", "training"],
  [["validation", "holdout"], "validation", "training"],
  [["holdout"], "holdout", "training"],
  [[], "all", "training"],
])("with the splits %j, eval reports on %s and calibration validates on %s", async (splits, reported, calibration) => {
  const candidates = createCandidates(splits);
  expect(await selectReportedSplit(candidates)).toBe(reported);
  expect(await selectCalibrationSource(candidates, { split: "validation" })).toBe(calibration);
  expect(await selectCalibrationSource(candidates, { split: "training" })).toBe("training");
});
