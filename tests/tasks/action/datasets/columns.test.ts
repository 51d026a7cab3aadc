import { join } from "node:path";
import { expect, test } from "vitest";
import { parseColumnRoles } from "../../../../src/cli/parsers.js";
import { loadActionSplits, selectEvalSplit } from "../../../../src/tasks/action/splits.js";
import { migrateSavedRecipe } from "../../../../src/train/migrations.js";
import { createFileTree, loadDatasetSummary } from "./dataset-fixtures.js";

const createTable = (text) => createFileTree(["a.mp4", "b.mp4"], { "clips.csv": text });
const loadTable = (text, options) => loadDatasetSummary(createTable(text), "clips.csv", options);
const ROWS = "a.mp4,sit,ann,train\nb.mp4,run,bo,test";
const EXPECTED_DATASET = { train: ["a.mp4 sit"], test: ["b.mp4 run"], groups: ["ann", "bo"], notes: [] };

test.each(["video,label,athlete,partition", "video_name,tag,Patient ID,split_name,empty"])(
  "reads the columns %s",
  async (header) => expect(await loadTable(`${header}\n${ROWS}`)).toMatchObject(EXPECTED_DATASET),
);

test("rejects unknown columns until the option in the message maps or ignores them", async () => {
  const text = `video,move,Who?,stage\n${ROWS}`;
  await expect(loadTable(text)).rejects.toThrow(
    /"move", "Who\?", "stage".*--columns move=ignore,who=ignore,stage=ignore/,
  );
  const columns = parseColumnRoles("who=person, stage=split", parseColumnRoles("move=label"));
  expect(await loadTable(text, { columns })).toMatchObject(EXPECTED_DATASET);
});

test("the columns option maps a blank heading, and overrides a built-in one", async () => {
  const columns = { sample: "video", column2: "label", group: "ignore", set: "ignore" };
  expect(await loadTable(`sample,,group,set\n${ROWS}`, { columns })).toMatchObject({
    train: ["a.mp4 sit", "b.mp4 run"],
    groups: ["a", "b"],
  });
});

test.each([
  ["video,label,frameStart,frameEnd\na.mp4,sit,0,10", /"frameStart", "frameEnd".*convert frames/],
  ["video,label,tag\na.mp4,sit,indoor\nb.mp4,run,indoor", /column "tag"/],
  ["id,video,label\n7,a.mp4,sit\n7,b.mp4,run", /column "id"/],
  ["video,label,\na.mp4,sit,test", /"column 3".*column3=ignore/],
  ["sample,move\na.mp4,sit", /--columns NAME=video/],
  [Buffer.from("video,label\na.mp4,\xe1\xe5\xe3\nb.mp4,\xf8\xe0\xe3", "latin1"), /not UTF-8/],
])("rejects the table %#", (text, message) => expect(loadTable(text)).rejects.toThrow(message));

test("reports row IDs, comments and redundant columns", async () => {
  expect(await loadTable(",video,class,class_id,notes\n0,a.mp4,sit,4,blurred\n1,b.mp4,run,9,")).toMatchObject({
    train: ["a.mp4 sit", "b.mp4 run"],
    notes: [expect.stringContaining('ignored columns: "column 1", "class_id", "notes"')],
  });
});

test("a saved run without strictAnnotations keeps ignoring the columns that it ignored", async () => {
  expect(
    await loadTable(`video,label,athlete,partition\n${ROWS}`, migrateSavedRecipe({ task: "action" })),
  ).toMatchObject({
    train: ["a.mp4 sit", "b.mp4 run"],
    groups: ["a", "b"],
    notes: [expect.stringContaining('"athlete", "partition"')],
  });
});

test("selectEvalSplit reads a table as the model's run did", async () => {
  const data = [createTable(`video,label,person,stage\n${ROWS}`)];
  const getSplitName = async (reading, options) =>
    (await selectEvalSplit({ data, ...options }, { reading, heldOut: { groups: [], samples: [] } }, () => {})).name;
  expect(await getSplitName({ columns: { stage: "split" } })).toBe("test");
  expect(await getSplitName({})).toBe("all");
  expect(await getSplitName({}, { columns: { stage: "split" } })).toBe("test");
  await expect(getSplitName({ columns: {} })).rejects.toThrow('column "stage"');
});

test("reads Kinetics' tables, whose clips are already cut", async () => {
  const clips = ["train/sit/x_1_000040_000050.mp4", "train/x_1_000112_000122.mp4", "val/-y_000000_000010.mp4"];
  const header = "label,youtube_id,time_start,time_end,split,is_cc";
  const root = createFileTree(clips, {
    "annotations/train.csv": `${header}\nsit,x_1,40,50,train,0\n"front raises",x_1,112,122,train,0\nsit,gone,7,17,train,1`,
    "annotations/validate.csv": `${header}\nsit,-y,0,10,validate,0`,
    "annotations/test.csv": "youtube_id,time_start,time_end,split\nz,3,13,test",
  });
  expect(await loadDatasetSummary(root)).toMatchObject({
    classes: ["front raises", "sit"],
    train: [`${clips[0]} sit`, `${clips[1]} front raises`, "annotations/gone_000007_000017.mp4 sit"],
    validation: [`${clips[2]} sit`],
    test: undefined,
    groups: ["x_1", "x_1", "gone", "-y"],
  });
});

test("the columns option must name a column of some table, unless it is from a model's run", async () => {
  const table = join(createTable(`video,label,who,split\n${ROWS}`), "clips.csv");
  const classDirectories = createFileTree(["sit/a.mp4", "run/b.mp4"]);
  const loadSplits = (data, columns, defaultColumns) => loadActionSplits({ data, columns }, () => {}, defaultColumns);
  const columns = { Who: "person" };
  await expect(loadSplits([classDirectories], columns)).rejects.toThrow(/"Who", .* no table is read from it/);
  await expect(loadSplits([table], { ...columns, whom: "ignore" })).rejects.toThrow(/"whom", .* label, who, split/);
  expect((await loadSplits([classDirectories, table], columns)).train).toHaveLength(3);
  expect((await loadSplits([classDirectories], undefined, columns)).train).toHaveLength(2);
});

test("skips a final row of totals, and groups a subject ID in any notation", async () => {
  expect(await loadTable("video,label,subject\na.mp4,0,12.0\nb.mp4,1,1.2E+01\nTotal,1,24")).toMatchObject({
    train: ["a.mp4 0", "b.mp4 1"],
    groups: ["12", "12"],
    notes: [expect.stringContaining("row 4 is skipped")],
  });
});
