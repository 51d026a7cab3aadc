import { describe, expect, test } from "vitest";
import { createFileTree, loadDatasetSummary } from "./dataset-fixtures.js";

const CLIPS = ["a.mp4", "b 2.mp4"];
const loadList = (text, otherFiles = {}) =>
  loadDatasetSummary(createFileTree(CLIPS, { "list.txt": text, ...otherFiles }), "list.txt");

describe("openActionDataset with a list file", () => {
  test.each([
    "a.mp4 walk\nb 2.mp4 sit down\n",
    '\uFEFF# clips\r\npath\tlabel\r\n./a.mp4\twalk \r\n\r\n"b 2.mp4"\tsit down\r\n',
    "a.mp4,walk\rb 2.mp4; sit down\r,\ra.mp4 walk",
    "a walk\nb 2.avi sit down",
    "sep=;\nwalk;a.mp4\nsit down;b 2.mp4",
  ])("parses %j", async (text) => {
    expect((await loadList(text)).train).toEqual(["a.mp4 walk", "b 2.mp4 sit down"]);
  });

  test.each([
    [[0, 2], "walk\nrun\nsit\n"],
    [[1, 3], "walk\nrun\nsit\n"],
    [[1, 3], "2 run\r\n1 walk\r\n3 sit\r\n"],
    [["0.0", "2.0e+00"], "walk\nrun\nsit\n"],
    [[5, 9], "walk,5\nrun,6\nsit,9"],
    [["Walk", "sit"], "walk\nrun\nsit\n"],
  ])("maps the labels %j with the class file %j", async ([a, b], names) => {
    expect(await loadList(`a.mp4 ${a}\nb 2.mp4 ${b}`, { "classes.txt": names })).toMatchObject({
      classes: ["walk", "run", "sit"],
      train: ["a.mp4 walk", "b 2.mp4 sit"],
    });
  });

  test.each([
    ["a.mp4 0\nb 2.mp4 3", /line 2: "3" is not one of the 3 classes/],
    ["a.mp4 1\nb 2.mp4 2", /from 0 or from 1/],
    ["a.mp4 walk\nb 2.mp4 rnu", /line 2.*Did you mean "run"/],
    ["a.mp4 walk\na.mp4 run", /line 2.*"run" here, but "walk" in .*line 1/],
    ["a.mp4 0 2", /"0 2" is more than one label/],
    ["a.mp4,1.5,3,walk", /header/],
    ["a.mp4,walk,checked", /line 1: "walk\tchecked" is more than one label/],
    ["a.mp4 walk\nb 2.mp4", /line 2: the label is missing/],
    ["My clips\na.mp4 walk", /line 1: "My clips" names no video/],
    ["c.mp4 walk", /none of the listed clips exists/],
    ["\n", /lists no clips/],
  ])("rejects %j", (text, message) =>
    expect(loadList(text, { "classes.txt": "walk\nrun\nsit" })).rejects.toThrow(message),
  );

  test.each([
    "a.mp4  Fall  3  9  -1  -1  \nb 2.mp4  Wave  2  6  10  15",
    "a.mp4 fall 3 9\nb 2.mp4 wave 2 6",
    "a.mp4 fall train\nb 2.mp4 wave test",
    "a.mp4  fall  ann\nb 2.mp4  wave  bo",
    "a.mp4 fall 30\nb 2.mp4 fall 45\nc.mp4 wave 20\nd.mp4 wave 31",
  ])("rejects the further columns of %j, except for a saved run", async (text) => {
    const root = createFileTree(CLIPS, { "list.txt": text });
    await expect(loadDatasetSummary(root, "list.txt")).rejects.toThrow(/line 1: .* is more than one label.*quotes/);
    const { classes } = await loadDatasetSummary(root, "list.txt", { strictAnnotations: false });
    expect(classes).toHaveLength(text.split("\n").length);
  });

  test("keeps numbered class names, and quoted ones that resemble columns", async () => {
    expect((await loadList("a.mp4 pose 1\nb 2.mp4 pose 2")).classes).toEqual(["pose 1", "pose 2"]);
    expect((await loadList('a.mp4 "step 1 2"\nb 2.mp4 "step 3 4"')).classes).toEqual(["step 1 2", "step 3 4"]);
  });

  test("renames a repeated name in a class file if the labels are numbers", async () => {
    const classFile = { "label_map.txt": "leap\nturn\nturn" };
    expect(await loadList("a.mp4 0\nb 2.mp4 2", classFile)).toMatchObject({
      classes: ["leap", "turn", "turn (2)"],
      train: ["a.mp4 leap", "b 2.mp4 turn (2)"],
      notes: [expect.stringMatching(/label_map.txt repeats a class name.*"turn \(2\)"/)],
    });
    expect(await loadList("a.mp4 leap\nb 2.mp4 turn", classFile)).toMatchObject({
      classes: ["leap", "turn"],
      notes: [],
    });
  });

  test("keeps a comma in a label that is quoted or separated from its path by a space", async () => {
    expect((await loadList('a.mp4,"sit, stand"\nb 2.mp4 hop, skip')).classes).toEqual(["hop, skip", "sit, stand"]);
  });

  test("sorts integer labels numerically, and keeps a missing clip for validation to report", async () => {
    expect(await loadList("a.mp4 10\ngone.mp4 2")).toMatchObject({
      classes: ["2", "10"],
      train: ["a.mp4 10", "gone.mp4 2"],
    });
  });
});

describe("openActionDataset with a directory of list files", () => {
  test("strips MMAction2's frame counts, and names classes after their directories", async () => {
    const root = createFileTree(
      ["rawframes/walk/a 1/img_1.jpg", "rawframes/walk/a/img_1.jpg", "rawframes/run/b/img_1.jpg"],
      {
        "annotations/my_train_list.txt": "walk/a 1 30 0\nrun\\b 45 1\n",
        "annotations/vallist.txt": "walk/a\n",
      },
    );
    expect(await loadDatasetSummary(root)).toMatchObject({
      classes: ["walk", "run"],
      train: ["rawframes/walk/a 1 walk", "rawframes/run/b run"],
      validation: ["rawframes/walk/a walk"],
    });
  });

  test("keeps a number at the start of a class name", async () => {
    const root = createFileTree(["a/1.jpg", "b/1.jpg"], { "train.txt": "a 100 m sprint\nb walk" });
    expect((await loadDatasetSummary(root)).classes).toEqual(["100 m sprint", "walk"]);
  });

  test("finds each split's clips in that split's directory", async () => {
    const root = createFileTree(["videos_train/1.mp4", "videos_test/1.mp4"], {
      "train.csv": "1.mp4 a",
      "test.csv": "1.mp4 b",
    });
    expect(await loadDatasetSummary(root)).toMatchObject({
      train: ["videos_train/1.mp4 a"],
      test: ["videos_test/1.mp4 b"],
    });
  });

  test.each(["31\n32", "31 -1\n32 -1", "41\n42", "video_id\n31", "video,label\n31,\n32,"])(
    "skips the unlabelled test list %j with a note",
    async (text) => {
      const frames = [11, 12, 21, 31, 32].map((id) => `videos/${id}/1.jpg`);
      const lists = { "lists/train.csv": "11;wave\n12;nod", "lists/validate.csv": "21;nod", "lists/test.csv": text };
      expect(await loadDatasetSummary(createFileTree(frames, lists))).toMatchObject({
        classes: ["nod", "wave"],
        validation: ["videos/21 nod"],
        test: undefined,
        notes: [expect.stringContaining("test.csv: the test split has no labels")],
      });
    },
  );

  test("does not take the directory of unlabelled test clips for a class", async () => {
    const lists = { "train.txt": "sit/a.mp4\nrun/b.mp4", "test.txt": "unseen/c.mp4" };
    const dataset = await loadDatasetSummary(createFileTree(["sit/a.mp4", "run/b.mp4", "unseen/c.mp4"], lists));
    expect(dataset).toMatchObject({ classes: ["run", "sit"], test: undefined });
  });

  test("reports the files and split directories that it does not read", async () => {
    const files = ["train/a.mp4", "train/b.mp4", "test/c.mp4", "holdout.txt", "annotations/val.json", "README.md"];
    const { notes } = await loadDatasetSummary(createFileTree(files, { "train.txt": "a.mp4 sit\nb.mp4 run" }));
    expect(notes).toEqual([
      expect.stringMatching(/skipped 2 files .*holdout.txt.*val.json/),
      expect.stringMatching(/test: the annotations label no clip there/),
    ]);
  });

  test("rejects an ambiguous clip name, and two lists for one split", async () => {
    await expect(
      loadDatasetSummary(createFileTree(["x/1.mp4", "y/1.mp4"], { "train.txt": "1.mp4 a" })),
    ).rejects.toThrow(/is ambiguous/);
    await expect(loadDatasetSummary(createFileTree(["1.mp4", "train1.txt", "train2.txt"]))).rejects.toThrow(
      /could both be the train/,
    );
  });
});
