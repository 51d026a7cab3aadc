// Tests PoseTracker without a detector, on synthetic frames and a mock model.
import { expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { PoseTracker } from "../../../src/runtime/pose/tracker.js";

const [WIDTH, HEIGHT] = [320, 180];
const BODY_HEIGHT = 60;
const FRAME_RATE = 25;
/** Offsets from the body's center, in body heights. */
const JOINT_OFFSETS = { left_shoulder: [0.1, -0.45], left_hip: [0, 0], left_knee: [0.1, 0.2], left_ankle: [0, 0.45] };

/** Draws each body as a bright rectangle on a checkerboard, which `cameraX` shifts. */
function renderFrame(bodies, cameraX = 0) {
  const data = new Uint8Array(3 * WIDTH * HEIGHT);
  const fillRow = (y, left, right, value) =>
    data.fill(value, 3 * (y * WIDTH + Math.max(left, 0)), 3 * (y * WIDTH + Math.min(right, WIDTH)));
  for (const y of range(HEIGHT)) {
    for (let x = 16 * ((y >> 4) % 2) - (cameraX % 32); x < WIDTH; x += 32) fillRow(y, x, Math.max(0, x + 16), 60);
    for (const body of bodies) {
      if (Math.abs(y - body.y) < BODY_HEIGHT / 2) fillRow(y, body.x - 10, body.x + 10, 250);
    }
  }
  return { width: WIDTH, height: HEIGHT, channels: 3, data, bodies };
}

/** Like a top-down model, the mock sees a body only if it is inside the crop and at least 40% of its height. */
function estimateMockPose({ bodies }, { center, width, height: cropHeight }) {
  const cropLength = Math.max(cropHeight, width / 0.75);
  const body = bodies.find(
    ({ x, y }) =>
      Math.abs(x - center.x) < 0.375 * cropLength &&
      Math.abs(y - center.y) < 0.5 * cropLength - 0.3 * BODY_HEIGHT &&
      BODY_HEIGHT > 0.4 * cropLength,
  );
  const { x, y, score = 0.8 } = body ?? { ...center, score: 0.15 };
  return Object.values(JOINT_OFFSETS).map(([dx, dy]) => ({ x: x + dx * BODY_HEIGHT, y: y + dy * BODY_HEIGHT, score }));
}

/** Returns each frame's person, or undefined, and its number of model runs. */
async function trackScene(frameCount, getFrame, options) {
  const runCounts = Array(frameCount).fill(0);
  const people = [];
  const estimate = async (frame, crops) => {
    runCounts[people.length] += crops.length;
    return crops.map((crop) => estimateMockPose(frame, crop));
  };
  const tracker = new PoseTracker({ joints: Object.keys(JOINT_OFFSETS), estimate }, { smooth: false, ...options });
  for (const t of range(frameCount)) people.push((await tracker.next(getFrame(t), t / FRAME_RATE)).at(0));
  return { people, runCounts };
}

const getHipX = (person) => person?.keypoints[1].x;

test.each([
  [15, 32],
  [160, 90],
  [305, 148],
  [225, 60],
])("finds a static person at (%i, %i), a third of the frame's height, in the first frame", async (x, y) => {
  const frame = renderFrame([{ x, y }]);
  const { people } = await trackScene(5, () => frame);
  expect(people.map(getHipX)).toEqual(Array(5).fill(x));
  expect(people[0].angleScores).toEqual({ left_hip: 0.8, left_knee: 0.8 });
});

test("follows a person, reports nobody after they leave, and finds them again, with one model run per frame", async () => {
  const getBodies = (t) => (t < 20 ? [{ x: 40 + 4 * t, y: 130 }] : t < 60 ? [] : [{ x: 400 - 2 * t, y: 40 }]);
  const { people, runCounts } = await trackScene(80, (t) => renderFrame(getBodies(t)));
  const expectedXs = range(80).map((t) => getBodies(t)[0]?.x);
  expect(people.slice(0, 60).map(getHipX)).toEqual(expectedXs.slice(0, 60));
  expect(people.slice(63).map(getHipX)).toEqual(expectedXs.slice(63));
  expect([people[0].id, people[79].id]).toEqual([1, 2]);
  expect(Math.max(...runCounts.slice(1))).toBe(1);
});

test("keeps the ID through a brief occlusion", async () => {
  const { people } = await trackScene(30, (t) => renderFrame(t >= 10 && t < 20 ? [] : [{ x: 60 + 2 * t, y: 90 }]));
  expect([9, 15, 22].map((t) => people[t]?.id)).toEqual([1, undefined, 1]);
});

test("accepts a low-scoring body only if it moves against the background, or if the thresholds are lowered", async () => {
  const createBody = (x) => ({ x, y: 90, score: 0.45 });
  const isFound = async (getFrame, options) => (await trackScene(40, getFrame, options)).people.some(Boolean);
  const staticFrame = renderFrame([createBody(100)]);
  expect(await isFound(() => staticFrame)).toBe(false);
  expect(await isFound((t) => renderFrame([createBody(200 - 2 * t)], 2 * t))).toBe(false);
  expect(await isFound((t) => renderFrame([createBody(100 + 2 * t)]))).toBe(true);
  expect(await isFound(() => staticFrame, { minDetectionScore: 0.4 })).toBe(true);
});

test("switches from a body that has never moved to a moving one, but not from a resting person", async () => {
  const getLastHipX = async (getFirstX) => {
    const getBodies = (t) => [{ x: getFirstX(t), y: 90 }, ...(t >= 25 ? [{ x: 320 - t, y: 90 }] : [])];
    return getHipX((await trackScene(60, (t) => renderFrame(getBodies(t)))).people[59]);
  };
  expect(await getLastHipX(() => 60)).toBe(261);
  expect(await getLastHipX((t) => Math.min(60, 40 + 2 * t))).toBe(60);
});

test("minKeypointScore omits angles, and invalid options are rejected", async () => {
  const frame = renderFrame([{ x: 160, y: 90 }]);
  expect((await trackScene(1, () => frame, { minKeypointScore: 0.9 })).people[0].angles).toEqual({});
  await expect(trackScene(1, () => frame, { minTrackingScore: 25 })).rejects.toThrow(/minTrackingScore must be/);
  await expect(trackScene(1, () => frame, { searchCropCount: 0 })).rejects.toThrow(/searchCropCount must be/);
});
