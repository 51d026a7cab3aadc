import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { mapValues } from "../../../src/core/collections.js";
import { range } from "../../../src/core/math.js";
import { scorePosePredictions } from "../../../src/tasks/pose/score.js";
import { writeMat } from "../../support/mat.js";
import {
  createBlankJpeg,
  createCocoFile,
  createMpiiEntry,
  createMpiiGroundTruth,
  writeTempFiles,
} from "../../support/pose-data.js";
import { getSharedPath, hasSharedData } from "../../support/shared.js";

const writeJsonFile = (content) => join(writeTempFiles({ "out.json": content }), "out.json");

function writeMatFile(name, variables) {
  const path = join(writeTempFiles({}), name);
  writeMat(path, variables);
  return path;
}

describe("scorePosePredictions on ordered poses", () => {
  const pose = range(14).map((joint) => [joint, 5]);
  const data = [...range(14), ...Array(28).fill(5)].flatMap((value) => Array(2000).fill(value));
  const lspFile = writeMatFile("joints.mat", { joints: { shape: [3, 14, 2000], data } });
  const poses = Array(1000)
    .fill(pose)
    .fill(Array(14).fill([0, 99]), 750);

  it("scores MATLAB and JSON files on LSP's test split", async () => {
    const expected = { layout: "LSP", split: "test", samples: 1000, metrics: { pck: 75, auc: 75 } };
    const matFile = writeMatFile("out.mat", { preds: { shape: [1000, 14, 2], data: poses.flat(2) } });
    expect(await scorePosePredictions(lspFile, matFile)).toMatchObject(expected);
    expect(await scorePosePredictions(lspFile, writeJsonFile(poses))).toMatchObject(expected);
  });

  it("reads MPII predictions as one-based", async () => {
    const predictions = writeJsonFile(Array(2).fill(createMpiiEntry().joints));
    const fromMat = await scorePosePredictions(writeMatFile("truth.mat", createMpiiGroundTruth(2)), predictions);
    expect(fromMat).toMatchObject({ layout: "MPII", split: "validation", metrics: { pckh: 100, auc: 100 } });
    const fromJson = await scorePosePredictions(writeJsonFile([createMpiiEntry(), createMpiiEntry()]), predictions);
    expect([fromJson.split, fromJson.metrics]).toEqual(["train", { pck: 100, auc: 100 }]);
  });

  it("rejects a wrong person count, joint count or shape", async () => {
    await expect(scorePosePredictions(lspFile, writeJsonFile([pose]))).rejects.toThrow("has 1 poses for 1000 people");
    await expect(scorePosePredictions(lspFile, writeJsonFile([pose.slice(1)]))).rejects.toThrow(
      "expected a list of 14 joints",
    );
    const transposed = writeMatFile("out.mat", { preds: { shape: [2, 14, 1000], data: poses.flat(2) } });
    await expect(scorePosePredictions(lspFile, transposed)).rejects.toThrow('"preds" has shape [2, 14, 1000]');
  });
});

describe("scorePosePredictions on COCO results", () => {
  const groundTruthFile = writeJsonFile(createCocoFile());
  const createResult = (changes) => ({
    image_id: 1,
    keypoints: [20, 20, 0, 20, 60, 0, 0, 0, 0],
    score: 0.5,
    ...changes,
  });

  it("scores results without rescoring, and without the image files", async () => {
    const falsePositive = createResult({ keypoints: Array(9).fill(150), score: 0.4 });
    const expected = { layout: "COCO", samples: 1, metrics: { ap: 100, pck: 100 } };
    expect(await scorePosePredictions(groundTruthFile, writeJsonFile([falsePositive, createResult()]))).toMatchObject(
      expected,
    );
    expect((await scorePosePredictions(groundTruthFile, writeJsonFile([]))).metrics).toMatchObject({ ap: 0, pck: 0 });
  });

  it("matches image_id to the file names of YOLO images", async () => {
    const labels = "0 0.5 0.5 0.5 0.5 0.1 0.2 2 0.1 0.6 2 0 0 0";
    const directory = writeTempFiles({ "images/0001.jpg": await createBlankJpeg(200, 100), "labels/0001.txt": labels });
    expect(await scorePosePredictions(directory, writeJsonFile([createResult()]))).toMatchObject({
      layout: "YOLO-pose",
      metrics: { ap: 100 },
    });
  });

  it("rejects an unknown image_id and a wrong joint count", async () => {
    await expect(scorePosePredictions(groundTruthFile, writeJsonFile([createResult({ image_id: 8 })]))).rejects.toThrow(
      "has no image_id 8",
    );
    await expect(
      scorePosePredictions(groundTruthFile, writeJsonFile([createResult({ keypoints: [1, 2, 3] })])),
    ).rejects.toThrow("each of 3 joints");
  });
});

describe.skipIf(!hasSharedData)("scorePosePredictions on published predictions", () => {
  const scoreSharedFiles = (data, predictions) =>
    scorePosePredictions(getSharedPath(`data/pose/${data}`), getSharedPath(`data/pose/${predictions}`));
  const closeToEach = (expectedMetrics, digits) => mapValues(expectedMetrics, (value) => expect.closeTo(value, digits));

  it.each(["mpii-val", "mpii-val/detections_our_format.mat"])("matches pytorch-pose on %s", async (data) => {
    const columns = { head: 95.8, shoulder: 94.57, elbow: 88.12, wrist: 83.31, hip: 86.24, knee: 80.88, ankle: 77.44 };
    expect(await scoreSharedFiles(data, "mpii-val/bearpaw-hg_s2_b1.mat")).toMatchObject({
      samples: 2958,
      metrics: closeToEach({ pckh: 87.3, pckhJointMean: 86.76 }, 2),
      breakdown: closeToEach(columns, 2),
    });
  });

  it.each(["coco-sample", "coco-sample/test_coco.json"])("matches pycocotools on %s", async (data) => {
    const expectedMetrics = { ap: 86.089, ap50: 99.3145, ap75: 91.0891, apMedium: 77.5578, apLarge: 93.7252, ar: 87.5 };
    expect((await scoreSharedFiles(data, "coco-sample/example_coco_preds.json")).metrics).toMatchObject(
      closeToEach(expectedMetrics, 4),
    );
  });
});
