import { expect, test } from "vitest";
import { findJointIndices, makeSkeleton, SKELETONS } from "../../../src/runtime/pose/skeleton.js";

test("makeSkeleton infers the flip indices of LSP, MPII and COCO from their joint names", () => {
  expect(SKELETONS.lsp.mirror).toEqual([5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 7, 6, 12, 13]);
  expect(SKELETONS.mpii.mirror).toEqual([5, 4, 3, 2, 1, 0, 6, 7, 8, 9, 15, 14, 13, 12, 11, 10]);
  expect(SKELETONS.coco.mirror).toEqual([0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]);
});

test("findJointIndices ignores spelling differences, and finds all LSP joints in MPII", () => {
  const spellings = ["LeftWrist", "l-wrist", "wrist.L", "LWrist", "Left Wrist", "right_wrist", "toe"];
  expect(findJointIndices(spellings, SKELETONS.coco.joints)).toEqual([9, 9, 9, 9, 9, 10, -1]);
  expect(findJointIndices(SKELETONS.lsp.joints, SKELETONS.mpii.joints)).not.toContain(-1);
});

test.each([
  ["1 2", null],
  ["left_paw right_paw left_ear", null],
  ["left_wrist right_wrist face-0 face-1", null],
  ["left_wrist right_wrist nose_0 nose_1", null],
  ["left_ear right_ear paw_a paw_b", null],
  ["left_eye right_eye mouth_corner", null],
  ["left_ear right_ear middle_finger", null],
  ["left_ear right_ear LF_paw RF_paw", [1, 0, 3, 2]],
  ["paw_FL paw_HL paw_FR paw_HR", [2, 3, 0, 1]],
  ["snout leftear rightear tailbase", [0, 2, 1, 3]],
  ["lhip rhip spine2 root_of_tail", [1, 0, 2, 3]],
  ["LHip RHip MidHip hip HeadTop", [1, 0, 2, 3, 4]],
])("makeSkeleton infers flip indices only if every joint is paired or on the midline: %s", (names, expected) => {
  expect(makeSkeleton({ joints: names.split(" ") }, "file").mirror).toEqual(expected);
});

test.each([
  [["a", "b", "c"], [1, 2, 0], /must swap joints in pairs.* a, b, c/],
  [["nose", "left_eye", "right_eye"], [0, 1, 2], /must swap left with right.* left_eye, right_eye/],
  [["a", "b"], [0], /1 entries for 2 joints/],
  [["l_eye", "LeftEye"], undefined, /"LeftEye" is named twice/],
])("makeSkeleton rejects %j with flip indices %j", (joints, mirror, message) => {
  expect(() => makeSkeleton({ joints, mirror }, "file")).toThrow(message);
});
