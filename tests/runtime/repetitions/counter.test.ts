// Tests RepetitionCounter on a synthetic stick figure, seen from the side.
import { describe, expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { Random } from "../../../src/core/random.js";
import { createPersonFactory } from "../../../src/runtime/pose/estimator.js";
import { RepetitionCounter } from "../../../src/runtime/repetitions/counter.js";

const PARTS = ["ankle", "knee", "hip", "shoulder", "elbow", "wrist"];
const createPerson = createPersonFactory(["left", "right"].flatMap((side) => PARTS.map((part) => `${side}_${part}`)));
const BOX = { x: 0, y: 0, width: 1, height: 1 };

/** Returns the keypoints of a figure 200 pixels tall. `knee`, `left` and `right` (the elbows) are flexions in degrees. */
function createPose({ knee = 0, left = 0, right = 0, lift = 0 }) {
  return [left, right].flatMap((elbow) => {
    const segments = [
      [0, 0],
      [55, 180 - knee / 2],
      [55, 180 + knee / 2],
      [70, 180],
      [35, 0],
      [35, elbow],
    ];
    let [x, y] = [300, 400 - lift];
    return segments.map(([length, degrees]) => {
      x += length * Math.sin((degrees * Math.PI) / 180);
      y += length * Math.cos((degrees * Math.PI) / 180);
      return { x, y, score: 0.8 };
    });
  });
}

/** A segment is `[seconds, getState]`, where `getState` maps a depth, which goes from 0 to 1 and back, to a state. */
const rest = (seconds) => [seconds, () => ({})];
const squat = (seconds, degrees = 100) => [seconds, (depth) => ({ knee: degrees * depth })];
const curl = (side) => [1.5, (depth) => ({ [side]: 140 * depth })];
const hop = [0.45, (depth) => ({ lift: 25 * depth, knee: 25 * (1 - depth) })];
const repeat = (count, segment) => Array(count).fill(segment);

/** Returns the repetitions of `segments`, each with the time at which `next` returned it. */
function countSegments(segments, { frameRate = 30, options, transform = (pose) => pose } = {}) {
  const random = new Random(1);
  const addNoise = ({ x, y, score }) => ({ x: x + random.integer(3) - 1, y: y + random.integer(3) - 1, score });
  const states = segments.flatMap(([seconds, getState]) => {
    const frameCount = Math.round(seconds * frameRate);
    return range(frameCount).map((frame) => getState(Math.sin((Math.PI * frame) / frameCount) ** 2));
  });
  const counter = new RepetitionCounter(options);
  const repetitions = states.flatMap((state, frame) => {
    const time = frame / frameRate;
    const pose = transform(createPose(state).map(addNoise), time, random);
    return counter.next(pose && createPerson(BOX, pose), time).map((repetition) => ({ ...repetition, time }));
  });
  repetitions.push(...counter.finish());
  expect(counter.count).toBe(repetitions.length);
  return repetitions;
}

const moveCamera = (pose, time) =>
  pose.map(({ x, y, score }) => {
    const zoom = 1 + 0.1 * Math.sin(time / 2);
    return { x: zoom * x + 40 * Math.sin(time), y: zoom * y + 6 * Math.sin(8 * time), score };
  });

describe("without options", () => {
  test("reports each repetition's interval and ranges, soon after it ends", () => {
    const repetitions = countSegments([rest(1), ...repeat(4, squat(2)), rest(2)]);
    expect(repetitions).toHaveLength(4);
    for (const [index, { start, end, angles, time }] of repetitions.entries()) {
      expect(Math.abs(start - 1 - 2 * index)).toBeLessThan(0.25);
      expect(Math.abs(end - 3 - 2 * index)).toBeLessThan(0.25);
      expect(Math.abs(angles.left_knee.min - 80)).toBeLessThan(4);
      expect(Math.abs(angles.left_knee.range - 100)).toBeLessThan(6);
      expect(angles.left_elbow.range).toBeLessThan(8);
      // The second repetition confirms the first.
      if (index > 0) expect(time - end).toBeLessThan(0.5);
    }
  });

  test.each([
    ["sets with a long pause", [...repeat(3, squat(2)), rest(50), squat(2), rest(5), squat(2)], 5],
    ["tempo changes", [1, 1, 4, 4, 0.7, 0.7, 2].map((seconds) => squat(seconds)), 7],
    ["slow repetitions", repeat(3, squat(12)), 3],
    ["shrinking repetitions", range(10).map((index) => squat(1.5, 110 - 6 * index)), 10],
    ["each side of an alternating movement", range(8).map((index) => curl(index % 2 ? "left" : "right")), 8],
    ["one exercise after another", [...repeat(4, squat(2)), rest(3), ...repeat(5, curl("left"))], 9],
    ["hops", repeat(12, hop), 12],
    ["a lone repetition", [rest(1), squat(2), rest(1)], 1],
    ["no isolated gesture before a set", [curl("left"), rest(2), ...repeat(3, squat(2))], 3],
  ])("counts %s", (_, segments, expectedCount) => {
    expect(countSegments(segments)).toHaveLength(expectedCount);
  });

  const dropKeypoints = (pose, _, random) =>
    random.integer(10) ? pose.map((point) => (random.integer(5) ? point : { x: 0, y: 0, score: 0.1 })) : undefined;
  test.each([
    ["at 8 frames per second", { frameRate: 8 }],
    ["at 120 frames per second", { frameRate: 120 }],
    ["with dropped keypoints and frames", { transform: dropKeypoints }],
    ["with a moving camera", { transform: moveCamera }],
  ])("counts %s", (_, settings) => {
    expect(countSegments([rest(2), ...repeat(6, squat(1.5)), rest(2)], settings)).toHaveLength(6);
  });

  const flickerWrists = (pose, time) =>
    pose.map((point, joint) =>
      joint % 6 === 5 && Math.sin(time ** 1.5) > 0.5 ? { ...point, x: point.x + 50 } : point,
    );
  test.each([
    ["jitter", undefined],
    ["a moving camera", moveCamera],
    ["wrists that flicker between two positions", flickerWrists],
  ])("counts 0 for a person standing still, with %s", (_, transform) => {
    expect(countSegments([rest(20)], { transform })).toEqual([]);
  });

  test("counts a ten-minute stream", () => {
    const segments = repeat(10, [...repeat(20, squat(2)), rest(20)]).flat();
    expect(countSegments(segments, { frameRate: 10 })).toHaveLength(200);
  });

  test("finishes the stream when the time decreases, and keeps the count", () => {
    const counter = new RepetitionCounter();
    for (const frame of range(122)) {
      const knee = 100 * Math.sin((Math.PI * (frame % 61)) / 60) ** 2;
      counter.next(createPerson(BOX, createPose({ knee })), (frame % 61) / 30);
    }
    expect([counter.count, counter.finish().length, counter.count]).toEqual([1, 1, 2]);
  });
});

describe("with an angle and thresholds", () => {
  const options = { angle: "left_knee", low: 100, high: 160 };

  test("counts only round trips across both thresholds, with their full range", () => {
    const repetitions = countSegments([rest(3), squat(2), squat(2, 70), squat(2), curl("left")], { options });
    expect(repetitions.map(({ start }) => Math.round(start))).toEqual([3, 7]);
    expect(repetitions.map(({ end, time }) => time - end)).toEqual([0, 0]);
    expect(Math.abs(repetitions[1].angles.left_knee.range - 100)).toBeLessThan(6);
  });

  test("ignores a single-frame outlier", () => {
    const transform = (pose, time) => (time === 1 ? createPose({ knee: 120 }) : pose);
    expect(countSegments([rest(2)], { options, transform })).toEqual([]);
  });

  test("rejects invalid thresholds, and an angle that the skeleton lacks", () => {
    expect(() => new RepetitionCounter({ ...options, low: 170 })).toThrow(/low is 170 and high is 160/);
    expect(() => countSegments([rest(1)], { options: { ...options, angle: "knee" } })).toThrow(/Choose from left_knee/);
  });
});
