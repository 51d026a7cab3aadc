import { describe, expect, test } from "vitest";
import { importModel } from "../../../../src/api/import.js";
import { range } from "../../../../src/core/math.js";
import { createNoiseArray } from "../../../../src/core/ndarray.js";
import { openExportedModel } from "../../../../src/runtime/node/session.js";
import { SKELETONS } from "../../../../src/runtime/pose/skeleton.js";
import { createTempOnnxPath, writeConstantOnnx } from "../../../onnx/third-party-models.js";

const WIDTH = 96;
const HEIGHT = 64;
const NCHW_SHAPE = [1, 3, HEIGHT, WIDTH];
const NHWC_SHAPE = [1, HEIGHT, WIDTH, 3];
const ANCHOR_COUNT = 12 * 8 + 6 * 4 + 3 * 2;

/** Imports the model at `path`, and returns its card and the keypoints of the second sample of a batch. */
async function importAndRun(path, options = {}, backend = "native") {
  const { model, card } = await importModel("pose", path, { out: createTempOnnxPath(), ...options });
  await using predictor = await openExportedModel(model, { backend, threads: 1 });
  const { data, shape } = await predictor.run(createNoiseArray([2, HEIGHT, WIDTH, 3]));
  expect([card.codec, shape]).toEqual(["keypoints", [2, card.skeleton.joints.length, 3]]);
  const getKeypoint = (joint) => [...data.subarray(3 * (shape[1] + joint)).subarray(0, 3)];
  return { card, keypoints: range(shape[1]).map(getKeypoint) };
}

const closeTo = (...values) => values.map((value) => expect.closeTo(value, 3));

describe("MoveNet", () => {
  const createPose = (x) => range(17).flatMap((joint) => [joint / 32, x, 0.75]);

  test.each(["int32", "float32"])("SinglePose with %s input is scaled from y, x to x, y in pixels", async (dtype) => {
    const path = writeConstantOnnx(NHWC_SHAPE, { output_0: [[1, 17, 3], createPose(0.25)] }, { dtype });
    const { card, keypoints } = await importAndRun(path);
    expect(keypoints[16]).toEqual(closeTo(24, 32, 0.75));
    expect(card.skeleton.joints).toEqual(SKELETONS.coco.joints);
    expect(card.input).toMatchObject({ channels: "rgb", mean: [0, 0, 0], std: Array(3).fill(1 / 255) });
  });

  test("MultiPose selects the person in the center", async () => {
    const people = [
      [...createPose(0.1), 0.1, 0, 0.9, 0.2, 0.9],
      [...createPose(0.5), 0.1, 0.4, 0.9, 0.6, 0.6],
    ];
    const path = writeConstantOnnx(NHWC_SHAPE, { output_0: [[6, 56], people.flat()] }, { dtype: "int32" });
    expect((await importAndRun(path)).keypoints[16]).toEqual(closeTo(48, 32, 0.75));
  });
});

describe("Ultralytics", () => {
  const createPose = (x, jointCount = 17) => range(jointCount).flatMap((joint) => [x, joint, 0.5]);
  /** Each candidate is the box's center x and size, and its confidence. */
  const neighbor = [12, 56, 0.95];
  const smallBystander = [48, 12, 0.9];
  const target = [52, 52, 0.6];
  const background = [48, 64, 0.2];

  function writeAnchorModel(rows, options) {
    const columns = rows[0].map((_, column) => range(ANCHOR_COUNT).map((anchor) => rows[anchor]?.[column] ?? 0));
    const outputs = { output0: [[columns.length, ANCHOR_COUNT], columns.flat()] };
    return writeConstantOnnx(options?.inputShape ?? NCHW_SHAPE, outputs, options);
  }
  const toAnchorRow = ([x, size, confidence]) => [x, 32, size / 2, size, confidence, ...createPose(x)];

  test.each(["native", "wasm"])(
    "the confident candidate that best fits the crop is selected on %s",
    async (backend) => {
      const path = writeAnchorModel([neighbor, background, target, smallBystander].map(toAnchorRow), { opset: 9 });
      const { card, keypoints } = await importAndRun(path, {}, backend);
      expect(keypoints[3]).toEqual(closeTo(52, 3, 0.5 * 0.6));
      expect(card.input).toMatchObject({ channels: "rgb", mean: [0, 0, 0], std: [1, 1, 1] });
    },
  );

  test("a confident candidate at the edge outranks an unconfident one in the center", async () => {
    const { keypoints } = await importAndRun(writeAnchorModel([background, neighbor].map(toAnchorRow)));
    expect(keypoints[0][0]).toBe(12);
  });

  test("a crop without a person has low keypoint scores", async () => {
    const { keypoints } = await importAndRun(writeAnchorModel([toAnchorRow(background)]));
    expect(keypoints[0]).toEqual(closeTo(48, 0, 0.1));
  });

  test("an end-to-end export has corner boxes and a class index", async () => {
    const rows = [neighbor, smallBystander, target].map(([x, size, confidence]) => [
      ...[x - size / 4, 32 - size / 2, x + size / 4, 32 + size / 2, confidence, 0],
      ...createPose(x),
    ]);
    const { keypoints } = await importAndRun(writeConstantOnnx(NCHW_SHAPE, { output0: [[300, 57], rows.flat()] }));
    expect(keypoints[3]).toEqual(closeTo(52, 3, 0.3));
  });

  const metadata = { task: "pose", names: "{0: 'cat', 1: 'dog'}", imgsz: "[64, 96]", kpt_shape: "[2, 2]" };
  const twoClassRows = [[48, 32, 20, 40, 0.1, 0.8, 1, 2, 3, 4]];

  test("metadata gives the input size, the class count, and the names and shape of the keypoints", async () => {
    const kpt_names = "{0: ['left_paw', 'right_paw'], 1: ['a', 'b']}";
    const inputShape = ["batch", 3, "height", "width"];
    const { card, keypoints } = await importAndRun(
      writeAnchorModel(twoClassRows, { inputShape, metadata: { ...metadata, kpt_names } }),
    );
    expect(keypoints).toEqual([closeTo(1, 2, 0.8), closeTo(3, 4, 0.8)]);
    expect(card.skeleton).toMatchObject({ joints: ["left_paw", "right_paw"], mirror: [1, 0] });
  });

  test.each([
    [{ kpt_names: "{0: ['0', '1'], 1: ['0', '1']}" }, /names of its 2 joints \(--skeleton/],
    [{ task: "detect" }, /Ultralytics "detect" model.*--detector/],
  ])("a model with the metadata %j is rejected", (overrides, message) =>
    expect(importAndRun(writeAnchorModel(twoClassRows, { metadata: { ...metadata, ...overrides } }))).rejects.toThrow(
      message,
    ),
  );
});

test("MediaPipe's landmarks lose their auxiliary points, and their visibility becomes a probability", async () => {
  const landmarks = range(39).flatMap((point) => [point, 2 * point, -50, 0, 9]);
  const outputs = { Identity: [[195], landmarks], Identity_1: [[1], [0.8]], Identity_3: [[16, 24, 39], []] };
  const { card, keypoints } = await importAndRun(writeConstantOnnx(NHWC_SHAPE, outputs));
  const leftKnee = card.skeleton.joints.indexOf("left_knee");
  expect([keypoints.length, leftKnee, card.skeleton.mirror[leftKnee]]).toEqual([33, 25, 26]);
  expect(keypoints[leftKnee]).toEqual(closeTo(25, 50, 0.4));
});

describe("other coordinate outputs", () => {
  const baseOptions = { skeleton: ["head", "tail"], channels: "rgb" };
  const points = [
    [2, 2],
    [0, 0, 0.5, 0.25],
  ];

  test.each([
    [{ points }, "x,y", "normalized", [48, 16, 1]],
    [{ points }, "y,x", "centered", [60, 48, 1]],
    [{ flat: [[8], [0, 0, 0, 0, 30, 20, 7, 0]] }, "x,y,ignore,logit", "pixels", [30, 20, 0.5]],
    [{ points, scores: [[2], [0.1, 1.5]] }, "x,y,score", "normalized", [48, 16, 1]],
  ])("are converted as the options describe (%#)", async (outputs, values, keypointUnits, expected) => {
    const options = { ...baseOptions, keypointValues: values.split(","), keypointUnits };
    const { keypoints } = await importAndRun(writeConstantOnnx(NCHW_SHAPE, outputs), options);
    expect(keypoints[1]).toEqual(closeTo(...expected));
  });

  test.each([
    [{}, /--keypoint-values and --keypoint-units describe, but .* points \[1, 2, 2\]/],
    [{ keypointValues: ["x", "y"] }, /Pass both/],
    [{ keypointValues: ["x", "x"], keypointUnits: "pixels" }, /one x, one y/],
    [{ keypointValues: ["x", "y", "score", "ignore"], keypointUnits: "pixels" }, /requires \[batch, keypoints, 4\]/],
    [{ keypointValues: ["x", "y"], keypointUnits: "pixels" }, /every output value is below 4/],
    [{ keypointValues: ["x", "y"], keypointUnits: "normalized", udp: true }, /--udp applies to heatmaps/],
    [{ keypointValues: ["x", "y"], keypointUnits: "normalized", channels: undefined }, /--channels rgb or bgr/],
  ])("are rejected with the options %j", (options, message) =>
    expect(importAndRun(writeConstantOnnx(NCHW_SHAPE, { points }), { ...baseOptions, ...options })).rejects.toThrow(
      message,
    ),
  );
});
