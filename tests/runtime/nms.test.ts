import { expect, test } from "vitest";
import { applyNms, computeIou, matchBoxesByIou } from "../../src/runtime/detection/nms.js";

const createBox = (x) => ({ x, y: 0, width: 10, height: 10 });

test("computeIou is 1 for equal boxes, 1/3 for half-overlapping ones, and 0 for disjoint ones", () => {
  expect([0, 5, 20].map((x) => computeIou(createBox(0), createBox(x)))).toEqual([1, 1 / 3, 0]);
});

test("applyNms compares each candidate only with the candidates that it selected", () => {
  const boxes = [0, 3, 6].map(createBox);
  expect(applyNms(boxes, (a, b) => computeIou(a, b) > 0.5)).toEqual([boxes[0], boxes[2]]);
});

test("matchBoxesByIou assigns each track to its best detection, and none below minIou", () => {
  expect(matchBoxesByIou([4, 1, 59].map(createBox), [0, 50].map(createBox), 0.15)).toEqual([-1, 0, -1]);
});
