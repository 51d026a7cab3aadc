import { describe, expect, test } from "vitest";
import { mean, range } from "../../src/core/math.js";
import { createFloat32Array } from "../../src/core/ndarray.js";
import { readImage } from "../../src/media/images.js";
import { createDetector } from "../../src/runtime/detection/detector.js";
import { createHumanSegmenter } from "../../src/runtime/detection/segmenter.js";
import { openSession } from "../../src/runtime/node/session.js";
import { buildChainModel } from "../support/onnx-chain.js";
import { writeHumanSegModel, writeYoloxModel } from "../support/onnx-networks.js";
import { createBlankImage, createTiledBackground, fillRectangle } from "../support/scenes.js";
import { getSharedPath, hasSharedData } from "../support/shared.js";

const ORANGE = [255, 160, 0];
const AZURE = [0, 160, 255];
const createSquare = (x, y, size) => ({ x: x - size / 2, y: y - size / 2, width: size, height: size });
const loadTestDetector = async (options) => createDetector(await openSession(writeYoloxModel(options)));
const roundBoxes = (boxes) => boxes.map(({ x, y, width, height }) => [x, y, width, height].map(Math.round));

test.each([8, 16, 32])("the YOLOX detector decodes stride %i to the pixels of a wide image", async (stride) => {
  const x = 640 + stride;
  const y = 384 + stride;
  const image = fillRectangle(createBlankImage(1280, 800), createSquare(x, y, 2 * stride), ORANGE);
  fillRectangle(image, createSquare(160, 384, 64), AZURE);
  const boxes = await (await loadTestDetector({ stride }))(image);
  expect(roundBoxes(boxes)).toEqual([[x - 160, y - 320, 320, 640]]);
  expect(boxes[0].score).toBeCloseTo(1 / (1 + Math.exp(-3)), 3);
});

test("the YOLOX detector returns one box for each person, clipped to a small, tall image", async () => {
  const image = fillRectangle(
    fillRectangle(createBlankImage(200, 320), createSquare(16, 160, 16), ORANGE),
    createSquare(132, 164, 8),
    ORANGE,
  );
  const boxes = roundBoxes(await (await loadTestDetector())(image)).sort(([a], [b]) => a - b);
  expect(boxes.map(([x]) => x)).toEqual([0, 92]);
  expect(boxes[0][2]).toBeLessThanOrEqual(60);
});

test("the YOLOX detector ignores classes other than person", async () => {
  expect(
    await (await loadTestDetector({ classIndex: 16 }))(
      fillRectangle(createBlankImage(640, 640), createSquare(320, 320, 32), ORANGE),
    ),
  ).toEqual([]);
});

test("the segmenter returns a mask of the person at the frame's aspect ratio", async () => {
  const body = { x: 100, y: 20, width: 20, height: 60 };
  const frame = fillRectangle(
    fillRectangle(createBlankImage(160, 96, 170), body, [120, 10, 10]),
    { ...body, x: 20 },
    [10, 120, 120],
  );
  const { data, ...size } = await createHumanSegmenter(await openSession(writeHumanSegModel()))(frame);
  expect(size).toEqual({ width: 160, height: 96 });
  expect(data).toEqual(fillRectangle(createBlankImage(160, 96), body, [255, 0, 0]).data.filter((_, i) => i % 3 === 0));
});

test("the detector and the segmenter reject an incompatible model, and name its file", async () => {
  const detectorSession = await openSession(writeYoloxModel());
  const segmenterSession = await openSession(writeHumanSegModel());
  await expect(createDetector(segmenterSession)).rejects.toThrow(/humanseg.onnx: .*\[1, 2, 192, 192\].*YOLOX/);
  await expect(createHumanSegmenter(detectorSession)(createTiledBackground())).rejects.toThrow(
    /yolox.onnx: .*\[1, 8400, 85\].*PP-HumanSeg/,
  );
  const uint8Session = await openSession(buildChainModel([1, 8, 8, 3], []));
  await expect(createDetector(uint8Session)).rejects.toThrow(/its input is not one float32 image/);
});

describe("detector output formats", () => {
  const INPUT_SIZE = 64;
  const ANCHOR_COUNT = 64 + 16 + 4;
  /** The cell in row 1 and column 1 of the grid of stride 16. */
  const PERSON_ANCHOR = 64 + 5;
  const CENTER_BOX = [24, 20, 16, 32];
  const GRID_BOX = [0.5, 0.25, Math.log(1), Math.log(2)];
  const CORNER_BOX = [16, 4, 32, 36];
  const image = fillRectangle(createBlankImage(128, 128), { x: 0, y: 0, width: 128, height: 128 }, ORANGE);

  /** Creates a detector whose output is `rows`. `inputs` collects the arrays that it receives. */
  function createMockDetector(rows, { metadata = {}, inputSize = INPUT_SIZE, inputs = [] } = {}) {
    return createDetector({
      name: "mock.onnx",
      metadata,
      inputs: [{ name: "images", dtype: "float32", shape: [1, 3, inputSize, inputSize] }],
      async run({ images }) {
        inputs.push(images.data);
        return { output: createFloat32Array(rows.flat(), [1, rows.length, rows[0].length]) };
      },
    });
  }
  const createRows = (person, background, count = ANCHOR_COUNT) =>
    range(count).map((anchor) => (anchor === PERSON_ANCHOR ? person : background));
  const transpose = (rows) => rows[0].map((_, column) => rows.map((row) => row[column]));
  const createMetadata = (names, entries) => ({ task: "detect", names, ...entries });

  const BGR_PIXEL = [0, 160, 255];
  const RGB_PIXEL = [1, 160 / 255, 0];
  const logit = Math.log(0.9 / 0.1);
  const ultralyticsRows = createRows([...CENTER_BOX, 0.81], [0, 0, 0, 0, 0.01]);
  const secondClassRows = transpose(createRows([...CENTER_BOX, 0, 0.81], [40, 40, 20, 20, 0.9, 0]));
  const endToEndRows = [
    [40, 40, 60, 60, 0.9, 2],
    [...CORNER_BOX, 0.81, 0],
  ];

  test.each([
    ["undecoded YOLOX", createRows([...GRID_BOX, 0.9, 0.9], [0, 0, 0, 0, 0, 0]), BGR_PIXEL],
    ["decoded YOLOX", createRows([...CENTER_BOX, 0.9, 0.9], [0, 0, 0, 0, 0, 0]), BGR_PIXEL],
    ["YOLOX with corners", createRows([...CORNER_BOX, 0.9, 0.9], [0, 0, 8, 8, 0, 0]), BGR_PIXEL],
    ["YOLOX with logits", createRows([...GRID_BOX, logit, logit], [0, 0, 0, 0, -6, -6]), BGR_PIXEL],
    ["YOLOv5", createRows([...CENTER_BOX, 0.9, 0.9], [0, 0, 0, 0, 0, 0], 3 * ANCHOR_COUNT), RGB_PIXEL],
    ["Ultralytics", transpose(ultralyticsRows), RGB_PIXEL],
    ["transposed Ultralytics", ultralyticsRows, RGB_PIXEL],
    ["Ultralytics with custom classes", secondClassRows, RGB_PIXEL, createMetadata(`{0: "men's ball", 1: 'person'}`)],
    ["end-to-end Ultralytics", endToEndRows, RGB_PIXEL],
    [
      "end-to-end Ultralytics with a row for each anchor",
      createRows([...CORNER_BOX, 0.81, 0], [0, 0, 0, 0, 0, 0]),
      RGB_PIXEL,
      createMetadata("{0: 'cow'}", { end2end: "True" }),
    ],
  ])("%s receives its own pixel format, and gives the person's box", async (_, rows, pixel, metadata) => {
    const inputs = [];
    const boxes = await (await createMockDetector(rows, { metadata, inputs }))(image);
    expect(roundBoxes(boxes)).toEqual([[32, 8, 32, 64]]);
    expect(boxes[0].score).toBeCloseTo(0.81);
    const firstPixel = range(3).map((channel) => inputs[1][channel * INPUT_SIZE ** 2]);
    expect(firstPixel).toEqual(pixel.map((value) => expect.closeTo(value)));
  });

  test.each([
    [createRows([...CENTER_BOX, 90, 90], [0, 0, 0, 0, 1, 1]), /scores reach 90/],
    [createRows([Number.NaN, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0]), /include NaN/],
    [range(ANCHOR_COUNT).map((anchor) => [(anchor % 8) / 8, 0.5, 0.2, 0.2, 0, 0]), /normalized/],
    [transpose(createRows([0.5, 0.5, 0.2, 0.4, 0.9], [0, 0, 0, 0, 0])), /not in pixels/],
    [[[...CORNER_BOX, 0, 0.9]], /not a class index/],
    [[[...CENTER_BOX, 0.9, 0]], /negative size/],
    [secondClassRows, /none of its 2 classes/, createMetadata("{0: 'cat', 1: 'dog'}")],
    [secondClassRows, /"obb" model/, createMetadata("{0: 'person'}", { task: "obb" })],
  ])("an invalid output is rejected when the detector is created (%#)", async (rows, message, metadata) => {
    const error = await createMockDetector(rows, { metadata }).catch((thrown) => thrown);
    expect([error.name, error.message.split(":")[0]]).toEqual(["UserError", "mock.onnx"]);
    expect(error.message).toMatch(message);
  });

  test("NMS receives only the 1000 best candidates", async () => {
    // Each of the 2100 anchors has a separate box, with a score that increases with its index.
    const rows = range(2100).map((anchor) => [
      8 + 6 * (anchor % 50),
      8 + 6 * Math.floor(anchor / 50),
      12,
      2,
      0.4 + anchor / 4200,
    ]);
    const detector = await createMockDetector(transpose(rows), { inputSize: 320 });
    const scores = (await detector(image)).map(({ score }) => score);
    expect(scores).toHaveLength(1000);
    expect(mean(scores)).toBeCloseTo(0.4 + 1599.5 / 4200);
  });
});

test.skipIf(!hasSharedData)("YOLOX-Nano finds the five people of a COCO image", async () => {
  const detector = await createDetector(await openSession(getSharedPath("data/pose/yolox-nano.onnx"), { threads: 1 }));
  expect(await detector(await readImage(getSharedPath("data/pose/coco-sample/images/000000197388.jpg")))).toHaveLength(
    5,
  );
});
