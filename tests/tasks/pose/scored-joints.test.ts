import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { importModel } from "../../../src/api/import.js";
import { formatEvaluation } from "../../../src/cli/format.js";
import { boxFromCorner } from "../../../src/core/geometry.js";
import { createFloat32Array } from "../../../src/core/ndarray.js";
import { SKELETONS } from "../../../src/runtime/pose/skeleton.js";
import { createApSplit, poseSplit } from "../../../src/tasks/pose/datasets/protocols.js";
import { evaluateSplit } from "../../../src/tasks/pose/evaluate.js";
import { resolveScoredJoints } from "../../../src/tasks/pose/metrics/scored-joints.js";
import { createTempOnnxPath, writeConstantOnnx } from "../../onnx/third-party-models.js";
import { writeTempFiles } from "../../support/pose-data.js";

const { lsp, coco } = SKELETONS;
const LIMB_JOINTS = lsp.joints.slice(0, 12);
const SIZE = 100;
const box = boxFromCorner(0, 0, SIZE, SIZE);
const labels = lsp.joints.map((_, joint) => ({ x: 20 + 4 * joint, y: 80 - 5 * joint }));
const pckSplit = poseSplit([{ image: "a.jpg", box, joints: labels }], lsp);

/** Evaluates a model with COCO's joints, which finds all of the labels except that of the left wrist. */
function evaluateCocoModel(split, joints, skeleton = coco) {
  const values = skeleton.joints.flatMap((name) => {
    const { x, y } = (name !== "left_wrist" && labels[lsp.joints.indexOf(name)]) || { x: 0, y: 99 };
    return [x, y, 1];
  });
  const card = { task: "pose", codec: "keypoints", input: { width: SIZE, height: SIZE }, skeleton };
  const predictor = { card, run: async () => createFloat32Array(values, [1, skeleton.joints.length, 3]) };
  const context = { loader: { loadPixels: async () => ({}) }, hardware: { device: "cpu" }, flip: false, joints };
  return evaluateSplit(predictor, { name: "test", split, skeleton: lsp }, context, [{ image: "a.jpg", box }]);
}

describe("evaluateSplit", () => {
  test("scores the joints that the model shares with the data, and names them", async () => {
    const evaluation = await evaluateCocoModel(pckSplit);
    expect(evaluation.joints).toEqual(LIMB_JOINTS);
    expect(evaluation.metrics.pck).toBeCloseTo((100 * 11) / 12);
    expect(evaluation.breakdown).toEqual({ shoulder: 100, elbow: 100, wrist: 50, hip: 100, knee: 100, ankle: 100 });
    expect(formatEvaluation(evaluation)).toMatch(/12 of its joints.*Scored joints: right_ankle, right_knee/s);
  });

  test("normalizes by the torso even if its joints are not scored", async () => {
    const wrists = ["right_wrist", "left_wrist"];
    expect((await evaluateCocoModel(pckSplit, wrists)).metrics.pck).toBe(50);
    expect((await evaluateCocoModel(pckSplit)).selectJoints(wrists).metrics.pck).toBe(50);
  });

  test("names no joints if all are scored", async () => {
    expect(await evaluateCocoModel(pckSplit, undefined, lsp)).not.toHaveProperty("joints");
  });

  test("computes OKS over the scored joints only", async () => {
    const instances = [{ joints: labels, box, area: 400, crowd: false }];
    const image = { id: "1", image: "a.jpg", size: { width: SIZE, height: SIZE }, instances };
    const evaluation = await evaluateCocoModel(await createApSplit([image], lsp, "labels.json", new Map(), {}));
    // An OKS of 11/12 passes 9 of the 10 thresholds.
    expect(evaluation.metrics.ap).toBeCloseTo(90);
    expect(evaluation.selectJoints(["right_knee"]).metrics.ap).toBe(100);
  });

  test("rejects a model without a shared joint, and a custom protocol that cannot score a subset", async () => {
    await expect(evaluateCocoModel(pckSplit, undefined, { joints: ["tail"] })).rejects.toThrow(/has no joint named/);
    const customSplit = { ...pckSplit, score: (estimates) => pckSplit.score(estimates) };
    await expect(evaluateCocoModel(customSplit)).rejects.toThrow(/cannot score 12 of its 14 joints/);
  });
});

describe("resolveScoredJoints", () => {
  test("reads names, a built-in skeleton, a skeleton file or a model", async () => {
    const moveNet = writeConstantOnnx([1, 32, 32, 3], { output_0: [[1, 17, 3], []] }, { dtype: "int32" });
    const { model } = await importModel("pose", moveNet, { out: createTempOnnxPath() });
    const file = join(writeTempFiles({ "joints.yaml": "joints: [neck, tail]" }), "joints.yaml");
    const options = [["LeftKnee", "right_knee"], "neck", "coco", file, model];
    expect(await Promise.all(options.map((option) => resolveScoredJoints(option, lsp, lsp)))).toEqual([
      ["right_knee", "left_knee"],
      ["neck"],
      LIMB_JOINTS,
      ["neck"],
      LIMB_JOINTS,
    ]);
    await expect(resolveScoredJoints(moveNet, lsp, lsp)).rejects.toThrow(/not a pose model with a card/);
  });

  test.each([
    ["left_kne", /data has no joint "left_kne". Did you mean "left_knee"/],
    [["neck", "left_knee"], /model has no joint "neck"/],
    ["missing.onnx", /missing.onnx/],
  ])("rejects %j", (option, message) => expect(resolveScoredJoints(option, lsp, coco)).rejects.toThrow(message));
});
