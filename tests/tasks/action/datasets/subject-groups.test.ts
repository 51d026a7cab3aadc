import { describe, expect, test } from "vitest";
import {
  findSuspectedSubjectLeaks,
  getSubjectGroup,
  inferSubjectGroups,
} from "../../../../src/tasks/action/datasets/subject-groups.js";
import { selectHoldoutSamples } from "../../../../src/tasks/action/splits.js";

const createClips = (label, groups) => groups.map((group) => ({ group, label, path: `/${label}/${group}.mp4` }));
const createSquatClips = (...groups) => createClips("squat", groups);
const createTwoClassClips = (groups) => ["squat", "lunge"].flatMap((label) => createClips(label, groups));
const SUBJECTS = ["ann", "ben", "cy", "di", "ed", "flo"];

describe("inferSubjectGroups", () => {
  test.each([
    ["numbered takes", (name) => [name, `${name} 2`, `${name.toUpperCase()} (3)`]],
    ["subdirectories", (name) => [`${name}/monday`, `${name}/friday`, `${name}/1`]],
  ])("keeps one subject's %s in the same split", (_, listTakes) => {
    const samples = inferSubjectGroups(createTwoClassClips(SUBJECTS.flatMap(listTakes)));
    const holdout = selectHoldoutSamples(samples, 0.3, () => ({}));
    const getSubjectName = ({ group }) => /^[a-z]+/.exec(group.toLowerCase())[0];
    expect([holdout.length, new Set(holdout.map(getSubjectName)).size]).toEqual([12, 2]);
    expect(
      findSuspectedSubjectLeaks(
        holdout,
        samples.filter((sample) => !holdout.includes(sample)),
      ),
    ).toEqual([]);
  });

  test.each([
    ["names without a take number", createTwoClassClips(SUBJECTS)],
    ["two views", createTwoClassClips(["front/1", "front/2", "side/1", "side/2"])],
    [
      "camera file counters",
      createTwoClassClips(["IMG_0001", "IMG_0002", "VID_0001", "VID_0002", "DSC_0001", "DSC_0002"]),
    ],
    [
      "names that each belong to one class",
      SUBJECTS.flatMap((name) => createClips(`not ${name}`, [name, `${name} 2`])),
    ],
  ])("merges no groups for %s", (_, samples) => {
    expect(inferSubjectGroups(samples).map(getSubjectGroup)).toEqual(samples.map(({ group }) => group));
  });
});

describe("findSuspectedSubjectLeaks", () => {
  test.each(["Zoé", "zoé 2", "zoé (2)", "zoé_2", "zoe\u0301"])(
    "matches the holdout group %s with a training group",
    (group) => {
      expect(findSuspectedSubjectLeaks(createSquatClips(group), createSquatClips("zoé", "ben"))).toEqual([
        `"${group}" and "zoé"`,
      ]);
    },
  );

  test("matches clips in the same subdirectory", () => {
    expect(findSuspectedSubjectLeaks(createSquatClips("zoé/a"), createSquatClips("zoé/b", "ben/a"))).toEqual([
      '"zoé/a" and "zoé/b"',
    ]);
  });

  test.each([
    ["other people", createSquatClips("ann"), createSquatClips("anna", "ben")],
    ["clips that are only numbered", createSquatClips("clip_1"), createSquatClips("clip_2", "clip_3")],
    ["clips named for their class", createSquatClips("squat 1"), createSquatClips("squat 2", "ben")],
    ["UCF101's groups", createSquatClips("v_Squat_g01"), createSquatClips("v_Squat_g02", "v_Lunge_g01")],
    ["people in a table", [{ ...createSquatClips("monday")[0], group: "team 1" }], createSquatClips("team 2", "ben")],
  ])("reports no leak for %s", (_, holdout, train) => {
    expect(findSuspectedSubjectLeaks(holdout, train)).toEqual([]);
  });
});
