import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { range } from "../../../src/core/math.js";
import { formatPartitionJson, readPartition, splitSubjects } from "../../../src/tasks/gait/datasets/partition.js";
import { getSharedPath, hasSharedData } from "../../support/shared.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import { writeTestFile } from "./sequence-fixtures.js";

const parsePartition = (text) => readPartition(writeTestFile(join(createTempDirectory(), "split.json"), text));

describe("readPartition", () => {
  it.each([
    { train: ["b", "a"], validation: [], test: ["c"] },
    { train: ["a"], validation: ["Zoë"], test: ["c"], probes: ["c-nm-000"] },
  ])("reads the output of formatPartitionJson", async (partition) => {
    expect(await parsePartition(formatPartitionJson(partition))).toEqual(partition);
  });

  it("accepts a byte-order mark, trailing spaces and duplicate IDs", async () => {
    const text = '\ufeff{"TRAIN_SET": ["a ", "a"],\r\n"TEST_SET": ["b"]}';
    expect(await parsePartition(text)).toEqual({ train: ["a"], validation: [], test: ["b"] });
  });

  it.each([
    [{ TRAIN_SET: ["a", "b"], TEST_SET: ["b"] }, /split.json: TRAIN_SET and TEST_SET both contain b/],
    [{ TRAIN_SET: [], VALIDATION_SET: ["b"], TEST_SET: ["b"] }, /VALIDATION_SET and TEST_SET both contain b/],
    [{ TRAIN_SET: [7], TEST_SET: [] }, /"TRAIN_SET\[0\]": expected a quoted subject ID/],
    [{ TRAIN_SET: [], TESTSET: [] }, /Did you mean "TEST_SET"/],
    [{ TRAIN_SET: [] }, /"TEST_SET": expected array/],
  ])("rejects %j", async (sets, message) => {
    await expect(parsePartition(JSON.stringify(sets))).rejects.toThrow(message);
  });
});

describe("splitSubjects", () => {
  const subjectIds = range(20).map(String);

  it("assigns each subject to one split, independently of input order", () => {
    const { train, validation, test } = splitSubjects(subjectIds, 0.3);
    expect([train.length + test.length, validation.length]).toEqual([20, 0]);
    expect(splitSubjects(subjectIds, 0.3, true).test).toHaveLength(6);
    expect(new Set([...train, ...test])).toEqual(new Set(subjectIds));
    expect(splitSubjects([...subjectIds, ...subjectIds].reverse(), 0.3).test).toEqual(test);
  });

  it("moves no training subject to the test split when subjects are added", () => {
    const { test } = splitSubjects(range(60).map(String), 0.3);
    expect(splitSubjects(subjectIds, 0.3).train.filter((subjectId) => test.includes(subjectId))).toEqual([]);
  });

  it.each([8, 9, 10, 12])(
    "leaves six of %i subjects, from which three can be held out, whatever their IDs",
    (count) => {
      const countTrainingSubjects = (prefix) =>
        splitSubjects(
          range(count).map((id) => `${prefix}-${id}`),
          0.3,
        ).train.length;
      expect(Math.min(...range(50).map(countTrainingSubjects))).toBe(6);
    },
  );

  it("keeps at least two subjects in each split, and throws with fewer than four", () => {
    expect([0.01, 0.99].map((testFraction) => splitSubjects(subjectIds, testFraction).test.length)).toEqual([2, 18]);
    expect(() => splitSubjects(["a", "b", "c"], 0.5)).toThrow(/at least 2 training subjects .* has 3/);
  });
});

describe.skipIf(!hasSharedData)("readPartition on OpenGait's files", () => {
  it.each([
    ["CASIA-B", 74, 50, undefined],
    ["CCPG", 100, 100, undefined],
    ["Gait3D", 3000, 1000, 1000],
    ["SUSTech1K", 250, 800, undefined],
  ])("reads the split sizes of %s", async (name, ...expectedCounts) => {
    const { train, test, probes } = await readPartition(getSharedPath(`data/gait/opengait-partitions/${name}.json`));
    expect([train.length, test.length, probes?.length]).toEqual(expectedCounts);
  });
});
