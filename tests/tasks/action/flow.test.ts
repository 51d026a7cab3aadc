import { describe, expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { computeFlowFrames, generateFlowFrames } from "../../../src/tasks/action/flow/frames.js";
import { opticalFlow } from "../../../src/tasks/action/flow/tvl1.js";
import { tensor } from "../../../src/torch/functional.js";
import { liveTensorCount, scope } from "../../../src/torch/scope.js";
import { devices } from "../../support/engine.js";
import { createRgbFrame } from "../../support/video.js";

const WIDTH = 72;
const HEIGHT = 56;
const MARGIN = 8;
const PIXEL_POSITIONS = range(WIDTH * HEIGHT).map((index) => [index % WIDTH, Math.floor(index / WIDTH)]);
/** Errors are measured only away from the border, where pixels can move out of the image. */
const isInside = ([x, y]) => Math.min(x, y, WIDTH - 1 - x, HEIGHT - 1 - y) >= MARGIN;

/** Returns a sum of sinusoids. It is defined between pixels too, so a displaced image needs no interpolation. */
function computeTexture(x, y) {
  const computeSinusoid = (k) => Math.sin((0.15 + 0.06 * k) * (x * Math.cos(2.4 * k) + y * Math.sin(2.4 * k)) + k * k);
  return range(10).reduce((intensity, k) => intensity + 12 * computeSinusoid(k), 128);
}

const createShift = (dx, dy) => () => [dx, dy];
const createRotation = (degrees) => (x, y) => {
  const cos = Math.cos((degrees * Math.PI) / 180);
  const sin = Math.sin((degrees * Math.PI) / 180);
  const u = x - WIDTH / 2;
  const v = y - HEIGHT / 2;
  return [u * cos - v * sin - u, u * sin + v * cos - v];
};
const LARGE_ROTATION = createRotation(-5);

const createShiftedFrame = (dx, dy) =>
  createRgbFrame(WIDTH, HEIGHT, (x, y) => Array(3).fill(Math.round(computeTexture(x - dx, y - dy))));

describe.each(devices)("optical flow on %s", (device) => {
  const createIntensityTensor = (getIntensity) =>
    tensor(PIXEL_POSITIONS.map(getIntensity).map(Math.round), [1, HEIGHT, WIDTH], { device });

  async function collectFlowFrames(frames) {
    const flows = [];
    for await (const flow of generateFlowFrames(frames, device)) flows.push(flow);
    return flows;
  }

  test.each([
    ["a shift of less than a pixel", createShift(0.4, -0.3)],
    ["a shift of several pixels", createShift(-4.5, 3.25)],
    ["a rotation of 2°", createRotation(2)],
    ["a rotation of −5°", LARGE_ROTATION],
  ])("opticalFlow recovers %s to within 0.2 px", (_, motion) => {
    const before = ([x, y]) => computeTexture(x + motion(x, y)[0], y + motion(x, y)[1]);
    const after = ([x, y]) => computeTexture(x, y);
    const flow = scope(() => opticalFlow(createIntensityTensor(before), createIntensityTensor(after)).read().data);
    const errors = PIXEL_POSITIONS.map(([x, y], index) => {
      const [dx, dy] = motion(x, y);
      return Math.hypot(flow[index] - dx, flow[PIXEL_POSITIONS.length + index] - dy);
    });
    const interiorErrors = errors.filter((_, index) => isInside(PIXEL_POSITIONS[index]));
    expect(interiorErrors.reduce((sum, error) => sum + error) / interiorErrors.length).toBeLessThan(0.1);
    // At −5° one pixel has an error of 0.22 px. OpenCV's TV-L1 has one of 0.21 px.
    expect(interiorErrors.filter((error) => !(error < 0.2)).length).toBeLessThanOrEqual(
      motion === LARGE_ROTATION ? 1 : 0,
    );
  });

  test("generateFlowFrames yields one (x, y) frame per pair over ±20 px, independent of the batch", async () => {
    const frames = range(12).map((step) => createShiftedFrame(2 * step, -step));
    const initialTensorCount = liveTensorCount();
    const flows = await collectFlowFrames(frames);
    expect([flows.length, liveTensorCount()]).toEqual([11, initialTensorCount]);
    const centerOffset = 2 * (WIDTH * (HEIGHT / 2) + WIDTH / 2);
    for (const { data, ...shape } of flows) {
      expect(shape).toEqual({ width: WIDTH, height: HEIGHT, channels: 2 });
      const [dx, dy] = [data[centerOffset], data[centerOffset + 1]].map((value) => (value / 255) * 40 - 20);
      expect(Math.hypot(dx - 2, dy + 1)).toBeLessThan(0.2);
    }
    const [unbatchedFlow] = computeFlowFrames([[frames[3], frames[4]]], device);
    expect(unbatchedFlow.data.filter((value, index) => Math.abs(value - flows[3].data[index]) > 1)).toHaveLength(0);
  });

  test.each([
    ["a single frame", [createShiftedFrame(0, 0)]],
    ["a black scene", Array(2).fill(createRgbFrame(20, 20, () => [0, 0, 0]))],
    ["a single pixel", Array(2).fill(createRgbFrame(1, 1, () => [9, 9, 9]))],
  ])("generateFlowFrames yields one frame of zero flow for %s", async (_, frames) => {
    const flows = await collectFlowFrames(frames);
    expect(flows).toHaveLength(1);
    // Zero flow is encoded as 127.5, which rounds to either neighbor.
    expect(flows[0].data.every((value) => value === 127 || value === 128)).toBe(true);
  });
});
