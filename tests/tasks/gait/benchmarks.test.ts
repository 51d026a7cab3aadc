import { join } from "node:path";
import { expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { selectSilhouetteFileNames } from "../../../src/tasks/gait/datasets/files.js";
import { openGaitDataset } from "../../../src/tasks/gait/datasets/open.js";
import { formatPartitionJson, readPartition } from "../../../src/tasks/gait/datasets/partition.js";
import { readSequence } from "../../../src/tasks/gait/datasets/sequence.js";
import { BENCHMARKS } from "../../../src/tasks/gait/metrics/benchmarks.js";
import { scoreRetrieval } from "../../../src/tasks/gait/metrics/retrieval.js";
import { selectEvalSplit } from "../../../src/tasks/gait/splits.js";
import { createFileTree, drawTestSilhouette, writeImageSequence, writeTestFile } from "./sequence-fixtures.js";

const createDataset = (directories) => createFileTree(directories.map((directory) => `${directory}/1.png`));
const formatLabels = (sequences) => sequences.map(({ person, condition, view }) => `${person}/${condition}/${view}`);

/** Selects the split that `eval` would score, and collects its notes. */
async function selectSplit(root, partitionSets) {
  const partition = partitionSets && writeTestFile(join(root, ".partition.json"), JSON.stringify(partitionSets));
  const notes = [];
  const split = await selectEvalSplit({ data: [root], partition }, undefined, ({ text }) => notes.push(text));
  return { ...split, notes: notes.join("\n") };
}

function scoreSplit({ sequences, protocol, lists }, getValue = ({ person }) => Number.parseInt(person, 10)) {
  const embeddedSequences = sequences.map((sequence) => ({
    ...sequence,
    embedding: Float32Array.of(getValue(sequence)),
  }));
  return scoreRetrieval(embeddedSequences, { protocol, lists, partCount: 1 });
}

test("OU-MVLP's raw layout has views above subjects, and its even subjects are tested with 01 as the gallery", async () => {
  const directories = ["000-00", "000-01", "090-00", "090-01"].flatMap((name) =>
    range(4).map((index) => `Silhouette_${name}/0000${index + 1}`),
  );
  const split = await selectSplit(createDataset(directories));
  expect(split.protocol).toBe("oumvlp");
  expect(formatLabels(split.sequences).slice(3, 5)).toEqual(["00002/01/090", "00004/00/000"]);
  expect(split.notes).toContain("published on OU-MVLP: the test data has 2 subjects instead of 5154, and 2 views");
  // Both probes are nearest to the gallery sequence of 00002. With the roles swapped, both would be correct.
  const values = { "00002/00": 0, "00002/01": 1, "00004/00": 3, "00004/01": 9 };
  expect(scoreSplit(split, ({ person, condition }) => values[`${person}/${condition}`]).metrics.rank1).toBe(50);
});

test("the built-in partitions have the benchmarks' subject counts", () => {
  const trainingCounts = { "casia-b": 74, ccpg: 100, oumvlp: 5153, grew: 20_000 };
  for (const [protocol, trainingCount] of Object.entries(trainingCounts)) {
    const { train, test: testSubjects } = BENCHMARKS[protocol].createPartition();
    expect([train.length, testSubjects.length]).toEqual([trainingCount, BENCHMARKS[protocol].testSubjectCount]);
  }
});

test("GREW's raw layout gets OpenGait's labels, without its unlabelled probes", async () => {
  const labels = [
    "00001/01/aaaaaaa1",
    "00001/02/bbbbbbb1",
    "00001train/00/ccccccc1",
    "00002/01/aaaaaaa2",
    "00002/02/bbbbbbb2",
  ];
  const rawRoot = createDataset([
    ...["00001/aaaaaaa1", "00001/bbbbbbb1", "00002/aaaaaaa2", "00002/bbbbbbb2"].map((path) => `test/gallery/${path}`),
    ...["train/00001/ccccccc1", "test/probe/ddddddd1", "distractor/1/eeeeeee1"],
  ]);
  for (const root of [rawRoot, createDataset([...labels, "probe/03/ddddddd1"])]) {
    expect(formatLabels((await openGaitDataset(root)).walks)).toEqual(labels);
    const split = await selectSplit(root, { TRAIN_SET: ["00001train"], TEST_SET: ["00001", "00002", "probe"] });
    expect(split.protocol).toBe("grew");
    expect(split.notes).not.toContain("not in the dataset");
    expect(scoreSplit(split)).toMatchObject({ metrics: { rank1: 100 }, probeCount: 2 });
  }
  expect(selectSilhouetteFileNames(["00001.png", "aaaaaaa1_gei.png"])).toEqual(["00001.png"]);
});

test("a third level that no two subjects share is not a view", async () => {
  const directories = ["1", "2", "3"].flatMap((person) => [`${person}/a/x${person}`, `${person}/b/y${person}`]);
  const split = await selectSplit(createDataset(directories));
  expect(split.protocol).toBe("default");
  expect(scoreSplit(split)).toMatchObject({ metrics: { rank1: 100 }, probeCount: 3 });
});

test("FreeGait's silhouettes are read from among its modalities, in both layouts", async () => {
  const toPaths = (getFile) =>
    ["1", "2"].flatMap((id) => ["image", "lidar"].map((name) => `${id}/devid0/s/${getFile(name)}`));
  for (const paths of [toPaths((name) => `${name}/${name}.pkl`), toPaths((name) => `${name}.pkl`)]) {
    expect(formatLabels((await openGaitDataset(createFileTree(paths))).walks)).toEqual(["1/devid0/s", "2/devid0/s"]);
  }
  expect(selectSilhouetteFileNames(["image.pkl", "kp3d.pkl", "lidar.pkl"])).toEqual(["image.pkl"]);
});

test("GALLERY_SET limits the gallery, and lists alone name no benchmark", async () => {
  const root = createDataset(["1", "2"].flatMap((id) => ["a", "b", "c"].map((camera) => `${id}/${camera}/s`)));
  const sets = { TRAIN_SET: [], TEST_SET: ["1", "2"], GALLERY_SET: ["1-a-s", "2-a-s"] };
  const split = await selectSplit(root, { ...sets, PROBE_SET: ["1-b-s", "2-b-s"] });
  expect(split.protocol).toBe("listed");
  expect(scoreSplit(split).results.map(({ ranks }) => ranks)).toEqual([[1], [1]]);
  expect(scoreSplit(await selectSplit(root, sets)).probeCount).toBe(4);
  expect(JSON.parse(formatPartitionJson(await readPartition(join(root, ".partition.json"))))).toEqual(sets);
  await expect(selectSplit(root, { ...sets, PROBE_SET: ["1-a-s"] })).rejects.toThrow("List each sequence in only one");
});

test("a sequence is aligned and cached separately for each height", async () => {
  const directory = await writeImageSequence([drawTestSilhouette(0)]);
  for (const height of [64, 128, 64]) {
    expect((await readSequence(directory, "silhouette", true, height)).shape).toEqual([1, height, height, 1]);
  }
});
