import { expect, test, vi } from "vitest";
import { mean, range } from "../../../src/core/math.js";
import { Random } from "../../../src/core/random.js";
import { createAngleCalculator } from "../../../src/runtime/pose/angles.js";
import { estimateImagePoses } from "../../../src/runtime/pose/estimator.js";
import { SKELETONS } from "../../../src/runtime/pose/skeleton.js";
import { PoseTracker } from "../../../src/runtime/pose/tracker.js";

const JOINT_OFFSETS = { "Hip.L": [0, -40], "Knee.L": [20, 0], "Ankle.L": [-20, 20], tail: [-20, 40] };
const createPersonBox = ({ x, y, size = 1 }) => ({
  x: x - 22 * size,
  y: y - 44 * size,
  width: 44 * size,
  height: 88 * size,
});

/** A mock frame lists its people's positions, and has no pixels. */
const createMockFrame = (people) => ({ width: 640, height: 480, people });
/** The mock estimator returns the joints of the person nearest to a crop's center, with a low score outside the crop. */
const createMockEstimator = (sampleNoise = () => 0) => ({
  joints: Object.keys(JOINT_OFFSETS),
  estimate: async ({ people }, crops) =>
    crops.map(({ center, width, height }) => {
      const getCenterDistance = ({ x, y }) => Math.hypot(x - center.x, y - center.y);
      const [{ x, y, size = 1 } = { x: -999, y: -999 }] = people.toSorted(
        (a, b) => getCenterDistance(a) - getCenterDistance(b),
      );
      return Object.values(JOINT_OFFSETS).map(([dx, dy]) => {
        const point = { x: x + size * dx + sampleNoise(), y: y + size * dy + sampleNoise() };
        const isInside = Math.abs(point.x - center.x) < width / 2 && Math.abs(point.y - center.y) < height / 2;
        return isInside ? { ...point, score: 0.8 } : { ...center, score: 0.05 };
      });
    }),
});
const estimator = createMockEstimator();
const detector = async ({ people }) => people.map((person) => ({ ...createPersonBox(person), score: 0.5 }));

async function trackFrames(tracker, frameCount, getPeople, getBoxes = () => undefined) {
  const frames = [];
  for (const t of range(frameCount))
    frames.push(await tracker.next(createMockFrame(getPeople(t)), t / 25, getBoxes(t)));
  return frames;
}
const getIds = (people) => people.map(({ id }) => id);
const getHipX = ({ keypoints }) => keypoints[0].x;

test("estimateImagePoses keeps the order of input boxes, and sorts detections by area", async () => {
  const image = createMockFrame([
    { x: 100, y: 200 },
    { x: 400, y: 200, size: 2 },
  ]);
  expect((await estimateImagePoses(estimator, image, image.people.map(createPersonBox))).map(getHipX)).toEqual([
    100, 400,
  ]);
  expect(await estimateImagePoses(estimator, image, [])).toEqual([]);
  const [first, second] = await estimateImagePoses(estimator, image, detector);
  expect([first, second].map(getHipX)).toEqual([400, 100]);
  expect(first).toMatchObject({ box: createPersonBox(image.people[1]), score: 0.4 });
  expect(first.angles).toEqual({ "Knee.L": expect.closeTo(90) });
});

test("estimateImagePoses falls back to the whole image without detections, if the pose is confident", async () => {
  const crop = createMockFrame([{ x: 320, y: 240, size: 5 }]);
  const emptyImage = createMockFrame([]);
  expect(await estimateImagePoses(estimator, crop, async () => [])).toEqual(await estimateImagePoses(estimator, crop));
  expect(await estimateImagePoses(estimator, emptyImage, async () => [])).toEqual([]);
  expect(await estimateImagePoses(estimator, emptyImage)).toHaveLength(1);
});

test("createAngleCalculator infers angles from joint names, and requires three confident keypoints", () => {
  const listAngleNames = (joints) =>
    Object.keys(createAngleCalculator(joints)(joints.map((_, x) => ({ x, y: 0, score: 1 }))).angles).sort();
  const expectedNames = ["left", "right"].flatMap((side) =>
    ["elbow", "hip", "knee", "shoulder"].map((j) => `${side}_${j}`),
  );
  for (const { joints } of Object.values(SKELETONS)) expect(listAngleNames(joints)).toEqual(expectedNames.sort());
  expect(listAngleNames(["1", "2", "3"])).toEqual([]);
  expect(listAngleNames(["rBigToe", "rAnkle", "rKnee", "lHip"])).toEqual(["rAnkle"]);
  const computeAngles = createAngleCalculator(["wrist", "shoulder", "elbow"]);
  const createArmPose = (x, y, score = 1) => [
    { x, y, score },
    ...[-5, 0].map((jointX) => ({ x: jointX, y: 0, score: 1 })),
  ];
  expect(
    [createArmPose(3, 0), createArmPose(-1, -1), createArmPose(-1, 1)].map((pose) =>
      Math.round(computeAngles(pose).angles.elbow),
    ),
  ).toEqual([180, 45, 45]);
  expect(computeAngles(createArmPose(3, 0, 0.4)).angleScores).toEqual({ elbow: 0.4 });
  expect(computeAngles(createArmPose(3, 0, 0.1))).toEqual({ angles: {}, angleScores: {} });
});

test("PoseTracker keeps the IDs of two crossing people, and runs the detector only periodically", async () => {
  const detect = vi.fn(detector);
  const getPeople = (t) => [
    { x: 100 + 5 * t, y: 200 },
    { x: 500 - 5 * t, y: 200 },
  ];
  const frames = await trackFrames(new PoseTracker(estimator, { detector: detect, smooth: false }), 80, getPeople);
  expect(new Set(frames.flatMap(getIds))).toEqual(new Set([1, 2]));
  expect(frames.filter((people) => people.length === 2).length).toBeGreaterThan(76);
  expect(frames[79].map(getHipX)).toEqual([495, 105]);
  expect(detect.mock.calls.length).toBeLessThan(7);
});

test("PoseTracker assigns a new ID to a new person, and keeps an ID through a brief occlusion", async () => {
  const getPeople = (t) => [
    ...((t < 10 || t >= 25) && t < 50 ? [{ x: 100 + 3 * t, y: 100 }] : []),
    ...(t >= 30 ? [{ x: 500, y: 300 }] : []),
    ...(t >= 90 ? [{ x: 250, y: 100 }] : []),
  ];
  const frames = await trackFrames(new PoseTracker(estimator, { detector }), 120, getPeople);
  expect([5, 15, 26, 49, 70, 119].map((t) => getIds(frames[t]))).toEqual([[1], [], [1], [1, 2], [2], [2, 3]]);
});

test("PoseTracker ends a track after repeated missed detections, and suppresses a duplicate box", async () => {
  const box = createPersonBox({ x: 100, y: 100 });
  const firstFrameDetector = vi.fn(async () => []).mockResolvedValueOnce([box, { ...box, x: box.x + 3 }]);
  const frames = await trackFrames(new PoseTracker(estimator, { detector: firstFrameDetector }), 100, () => [
    { x: 100, y: 100 },
  ]);
  expect([0, 40].map((t) => getIds(frames[t]))).toEqual([[1], [1]]);
  expect(frames.slice(52).flat()).toEqual([]);
});

test("PoseTracker follows a receding person from one initial box, and refits the box", async () => {
  const getPeople = (t) => [{ x: 150 + 4 * t, y: 240, size: Math.max(1, 3 - t / 25) }];
  const getBoxes = (t) => (t === 0 ? getPeople(0).map(createPersonBox) : []);
  const frames = await trackFrames(new PoseTracker(estimator, { smooth: false }), 100, getPeople, getBoxes);
  expect(frames.map(([person]) => [person.id, getHipX(person)])).toEqual(range(100).map((t) => [1, 150 + 4 * t]));
  expect(frames[99][0].box.height).toBeLessThan(120);
});

test("PoseTracker does not inflate a box for an outlier, and continues on two keypoints until a timeout", async () => {
  const degradePose = (pose, t) =>
    t < 10
      ? pose.with(3, { ...pose[3], x: pose[3].x + 70 })
      : pose.map((point, joint) => ({ ...point, score: joint < 2 ? 0.3 : 0 }));
  const estimate = async (frame, crops) =>
    (await estimator.estimate(frame, crops)).map((pose) => degradePose(pose, frame.people[0].t));
  const getPeople = (t) => [{ x: 150 + 2 * t, y: 240, t }];
  const getBoxes = (t) => (t === 0 ? getPeople(0).map(createPersonBox) : []);
  const frames = await trackFrames(new PoseTracker({ ...estimator, estimate }), 60, getPeople, getBoxes);
  expect(frames[1][0].box.width).toBeLessThan(50);
  expect([40, 50].map((t) => getIds(frames[t]))).toEqual([[1], []]);
});

test("PoseTracker's smoothing reduces jitter at rest, and has little lag at high speed", async () => {
  const random = new Random(3);
  const computeMeanError = async (speed, smooth) => {
    const noisyEstimator = createMockEstimator(() => random.integer(5) - 2);
    const frames = await trackFrames(new PoseTracker(noisyEstimator, { detector, smooth }), 60, (t) => [
      { x: 100 + speed * t, y: 200, size: 2 },
    ]);
    return mean(frames.map(([person], t) => Math.abs(getHipX(person) - 100 - speed * t)).slice(10));
  };
  expect(await computeMeanError(0, true)).toBeLessThan(0.6 * (await computeMeanError(0, false)));
  expect(await computeMeanError(8, true)).toBeLessThan(2);
});

test("PoseTracker discards its tracks when the time decreases", async () => {
  const tracker = new PoseTracker(estimator, { detector });
  await trackFrames(tracker, 10, () => [{ x: 100, y: 100 }]);
  expect((await tracker.next(createMockFrame([{ x: 500, y: 300 }]), 0)).map(getHipX)).toEqual([500]);
});
