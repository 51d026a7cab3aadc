import { expect, test } from "vitest";
import { restoreExportRecord, saveExportRecord } from "../../src/data/export-records.js";
import { createTrainingRecord } from "../../src/data/training-record.js";

test("restoreExportRecord adds the record that was saved for the same weights, and no other", async () => {
  const trainedOn = createTrainingRecord([{ digest: "abc" }]);
  await saveExportRecord({ task: "pose", trainedOn }, "weights");
  const restoreCard = async (fingerprint) => (await restoreExportRecord({ card: { task: "pose" }, fingerprint })).card;
  expect(await restoreCard("weights")).toEqual({ task: "pose", trainedOn });
  expect(await restoreCard("other weights")).toEqual({ task: "pose" });
});
