import { expect, test } from "vitest";
import { drawPeople } from "../../../src/runtime/pose/canvas.js";
import { createPersonFactory } from "../../../src/runtime/pose/estimator.js";
import { makeSkeleton } from "../../../src/runtime/pose/skeleton.js";

const skeleton = makeSkeleton({ joints: ["left_shoulder", "left_elbow", "left_wrist"] }, "arm");

/** Draws a right-angled arm on a 200×200 canvas. Returns the arguments of each call, by method name. */
function recordDrawing(options, wristScore = 1) {
  const pose = [
    { x: 19.5, y: 9.5, score: 1 },
    { x: 19.5, y: 49.5, score: 1 },
    { x: 59.5, y: 49.5, score: wristScore },
  ];
  const person = createPersonFactory(skeleton.joints)({ x: 10, y: 5, width: 60, height: 50 }, pose);
  const calls = {};
  const recordCall =
    (name) =>
    (...args) => {
      calls[name] = [...(calls[name] ?? []), args];
    };
  const context = new Proxy(
    { canvas: { width: 200, height: 200 } },
    { get: (target, name) => target[name] ?? recordCall(name) },
  );
  drawPeople(context, [person], { skeleton, ...options });
  return calls;
}

test("drawPeople scales and mirrors keypoints and boxes, and draws the inner sector of an angle", () => {
  const calls = recordDrawing({
    imageSize: { width: 100, height: 100 },
    mirror: true,
    boxes: true,
    angles: ["left_elbow"],
  });
  const [sector, ...joints] = calls.arc;
  expect(joints.map(([x, y]) => [x, y])).toEqual([
    [160, 20],
    [160, 100],
    [80, 100],
  ]);
  expect(calls.rect).toEqual([[60, 10, 120, 100]]);
  expect(sector.toSpliced(2, 1)).toEqual([160, 100, -Math.PI / 2, Math.PI, true]);
  expect(calls.fillText.map(([text]) => text)).toEqual(["90°"]);
});

test("drawPeople omits an uncertain keypoint, with its limb and angle", () => {
  const calls = recordDrawing({ angles: true, minScore: 0.5 }, 0.4);
  expect([calls.arc.length, calls.fillText, calls.rect]).toEqual([2, undefined, undefined]);
  expect(calls.lineTo).not.toContainEqual([60, 50]);
});
