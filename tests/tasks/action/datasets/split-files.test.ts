import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { getSharedPath, hasSharedData } from "../../../support/shared.js";
import { createFileTree, loadDatasetSummary } from "./dataset-fixtures.js";

describe("openActionDataset with UCF101's split files", () => {
  const sit = "Sit/v_Sit_g01_c01";
  const run = "Run/v_Run_g02_c01";
  const lists = {
    "ucfTrainTestlist/classInd.txt": "1 Sit\r\n2 Run\r\n3 Hop\r\n",
    "ucfTrainTestlist/trainlist01.txt": `${sit}.avi 1\r\n`,
    "ucfTrainTestlist/testlist01.txt": `${run}.avi\r\n`,
    "ucfTrainTestlist/trainlist02.txt": `${run}.avi 2\r\nHop/v_Hop_g01_c01.avi 3\r\n`,
    "ucfTrainTestlist/testlist02.txt": `${sit}.avi\r\n`,
  };

  test.each(["", "UCF-101"])("finds the split files from the directory %j", async (path) => {
    expect(
      await loadDatasetSummary(createFileTree([`UCF-101/${sit}.avi`, `UCF-101/${run}.avi`], lists), path),
    ).toMatchObject({
      layout: "UCF101 split 1",
      classes: ["Sit", "Run"],
      train: [`UCF-101/${sit}.avi Sit`],
      test: [`UCF-101/${run}.avi Run`],
      notes: [],
    });
  });

  test("reports the clips that no split file lists, and files of other types", async () => {
    const root = createFileTree([`${sit}.avi`, `${run}.avi`, "Run/extra.avi", "Run/labels.xlsx", "README"], lists);
    expect((await loadDatasetSummary(root)).notes).toEqual([
      expect.stringMatching(/skipped 2 files .*Run\/extra.avi, .*Run\/labels.xlsx\.$/),
    ]);
  });

  test("finds frame directories outside class directories, and reports missing clips", async () => {
    const root = createFileTree(["jpegs/v_Sit_g01_c01/1.jpg", "jpegs/v_Run_g02_c01/1.jpg"], lists);
    expect(await loadDatasetSummary(root, "jpegs", { split: 2 })).toMatchObject({
      train: ["jpegs/v_Run_g02_c01 Run"],
      notes: [expect.stringContaining("Hop/v_Hop_g01_c01.avi")],
    });
    await expect(loadDatasetSummary(root, "jpegs", { split: 3 })).rejects.toThrow(/list03.txt: no such file/);
  });

  test("ignores split files that list none of the dataset's clips", async () => {
    const root = createFileTree(["custom/a/1.mp4", "custom/b/1.mp4"], lists);
    expect((await loadDatasetSummary(root, "custom")).layout).toBe("Class folders");
    await expect(loadDatasetSummary(root, "custom", { partition: root })).rejects.toThrow(
      /no split file that lists a clip/,
    );
    await expect(loadDatasetSummary(root, "custom", { split: 2 })).rejects.toThrow(/split 2 requires/);
  });
});

test("openActionDataset reads HMDB51's flags for training, test and unused clips", async () => {
  const root = createFileTree(["a/1.avi", "a/2.avi", "b/1.avi"]);
  const loadWithSplitFile = (text) =>
    loadDatasetSummary(root, "", {
      partition: createFileTree([], { "a_test_split1.txt": "1.avi 1 \n2.avi 0 \n", "b_test_split1.txt": text }),
    });
  expect(await loadWithSplitFile("1.avi 2 \n")).toMatchObject({ train: ["a/1.avi a"], test: ["b/1.avi b"] });
  expect((await loadWithSplitFile("\uFEFF\r\n1.avi\t2\r\n")).test).toEqual(["b/1.avi b"]);
  await expect(loadWithSplitFile("")).rejects.toThrow(/lists no clips/);
  await expect(loadWithSplitFile("1.avi 3")).rejects.toThrow(/line 1: .* must end in 1/);
});

describe.skipIf(!hasSharedData)("openActionDataset with the official split files", () => {
  /** Lists the videos of split 1, for which the test creates empty files. */
  function listVideoNames(partition) {
    const files = readdirSync(partition).filter((name) => name.endsWith("1.txt"));
    return files.flatMap((file) => {
      const directory = /^(.*)_test_split/.exec(file)?.[1] ?? "";
      return readFileSync(join(partition, file), "utf8")
        .match(/\S+\.avi/g)
        .map((name) => join(directory, name));
    });
  }

  test.each([
    ["ucf101", 101, 9537, 3783],
    ["hmdb51", 51, 3570, 1530],
  ])("%s has %i classes, %i training clips and %i test clips", async (name, ...counts) => {
    const partition = getSharedPath(`data/action/${name}-splits`);
    const { classes, train, test, groups, notes } = await loadDatasetSummary(
      createFileTree(listVideoNames(partition)),
      "",
      {
        partition,
      },
    );
    expect([classes.length, train.length, test.length]).toEqual(counts);
    expect(notes).toEqual([]);
    const trainingGroups = new Set(groups.slice(0, train.length));
    expect([...new Set(groups.slice(train.length))].filter((group) => trainingGroups.has(group))).toEqual([]);
  });
});
