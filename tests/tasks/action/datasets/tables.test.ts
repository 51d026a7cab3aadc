import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test, vi } from "vitest";
import { probeVideo } from "../../../../src/media/video-probe.js";
import { writeVideo } from "../../../../src/media/video-writer.js";
import { selectEvalSplit } from "../../../../src/tasks/action/splits.js";
import { runCliJson } from "../../../support/cli.js";
import { createTempDirectory } from "../../../support/temp-directory.js";
import { createFileTree, loadDatasetSummary } from "./dataset-fixtures.js";

vi.mock("../../../../src/media/video-probe.js", { spy: true });

describe("openActionDataset with a table", () => {
  const loadTable = (text) =>
    loadDatasetSummary(createFileTree(["videos/a.mp4", "videos/b, é.mp4".normalize("NFD")], { "clips.csv": text }));

  test.each([
    'video,label,person,split\na.mp4,walk,ann,train\n"b, é.mp4",run,ann,test',
    "\uFEFFMy clips;;\r\n\r\nSet;File name;Notes;Subject ID;Class\r\nTrain;a;x;ann;walk \r\n;;;;\r\ntest;b, é;;Ann;run\r\n",
    'path, label, person, split\nvideos\\a.mp4, walk, ann, train\npath, label, person, split\n"b, é", "run", ann, test',
  ])("parses %j", async (text) => {
    const test = ["videos/b, é.mp4 run".normalize("NFD")];
    expect(await loadTable(text)).toMatchObject({ train: ["videos/a.mp4 walk"], test, groups: ["ann", "ann"] });
  });

  test.each([
    ["video,label\na.mp4,", /row 2: the label is missing/],
    ["video,label\na.mp4,NaN", /row 2: the label is missing/],
    ["video,label\na.mp4,walk", /all clips have the class "walk"/],
    ["video,label,split\n\na.mp4,walk,later", /row 3: "later" is not a split/],
    ["video,label\nb, é.mp4,run", /more cells than the header/],
    ['video,label\n"a.mp4,run\n', /quotation mark/],
    ["video,label,Label\na.mp4,a,b", /two columns/],
    ["video,start_frame,end_frame,label\na.mp4,1,9,run", /"start_frame", "end_frame".*convert frames/],
    ["video,start,duration,label\na.mp4,1,9,run", /"duration".*Segments require start and end/],
    ["video,start,label\na.mp4,1,run", /has no "end" column/],
  ])("rejects %j", (text, message) => expect(loadTable(text)).rejects.toThrow(message));
});

describe("openActionDataset with segments", () => {
  const video = join(createTempDirectory(), "long.mp4");
  const frame = { width: 16, height: 16, channels: 3, data: new Uint8Array(768) };
  beforeAll(() => writeVideo(video, Array(200).fill(frame), 2));

  function loadSegments(rows, options, header = "video;start;end;label") {
    const root = createFileTree(["empty.mp4", "frames/1.jpg"], { "labels.csv": [header, ...rows].join("\n") });
    copyFileSync(video, join(root, "a.mp4"));
    return loadDatasetSummary(root, "", options);
  }

  test("assigns gaps longer than one second to the background class", async () => {
    const rows = ["a.mp4;1:01;0:01:10,5;sit", "a.mp4;5;60 s;walk", "a.mp4;10,5;2.025E+01;Walk."];
    const labelled = ["a.mp4 61-70.5 sit", "a.mp4 5-60 walk", "a.mp4 10.5-20.25 walk"];
    expect(await loadSegments(rows)).toMatchObject({
      classes: ["background", "sit", "walk"],
      train: [...labelled, "a.mp4 0-5 background", "a.mp4 70.5-100 background"],
      groups: Array(5).fill("a.mp4"),
    });
    expect((await loadSegments(rows, { background: null })).train).toEqual(labelled);
    expect((await loadSegments(rows, { background: "Sit" })).classes).toEqual(["sit", "walk"]);
  });

  test.each([
    ["40,50", "a.mp4 40-50 sit"],
    ["300,400", "a.mp4 sit"],
  ])("reads the Kinetics times %s of a video that is named by its ID alone, without gaps", async (times, sample) => {
    const { train } = await loadSegments(
      [`sit,a,${times}`, "run,gone,0,10"],
      {},
      "label,youtube_id,time_start,time_end",
    );
    expect(train).toEqual([sample, "gone_000000_000010.mp4 run"]);
  });

  test("probes a video once, and again after it changes", async () => {
    const root = createFileTree([], { "labels.csv": "video,start,end,label\na.mp4,0,120,sit\na.mp4,0,1,run" });
    copyFileSync(video, join(root, "a.mp4"));
    probeVideo.mockClear();
    for (const _ of [1, 2]) expect((await loadDatasetSummary(root)).train[0]).toBe("a.mp4 0-100 sit");
    expect(probeVideo).toHaveBeenCalledOnce();
    await writeVideo(join(root, "a.mp4"), Array(8).fill(frame), 2);
    expect((await loadDatasetSummary(root)).train[0]).toBe("a.mp4 0-4 sit");
  });

  test("probes only the videos of the evaluated split in selectEvalSplit", async () => {
    const rows = ["a.mp4,0,9,sit,train", "b.mp4,0,9,sit,val", "c.mp4,0,9,sit,test"];
    const root = createFileTree([], { "labels.csv": ["video,start,end,label,split", ...rows].join("\n") });
    for (const name of ["a", "b", "c"]) copyFileSync(video, join(root, `${name}.mp4`));
    probeVideo.mockClear();
    const { samples } = await selectEvalSplit({ data: [root] }, undefined, () => {});
    expect(samples.map(({ label, end }) => `${label} ${end}`)).toEqual(["sit 9", "background 100"]);
    expect(probeVideo.mock.calls).toEqual([[join(root, "c.mp4")]]);
  });

  test("the score command applies --background and --no-background", () => {
    const results = Object.entries({ sit: 0, run: 10, idle: 20 }).map(([name, start]) => ({
      input: video,
      start,
      classes: [{ name, score: 1 }],
    }));
    const cwd = createFileTree([], {
      "labels.csv": `video,start,end,label\n${video},0,10,sit\n${video},10,20,run`,
      "scores.json": JSON.stringify({ results }),
    });
    const runScore = (...flags) =>
      runCliJson(["score", "action", "--data", "labels.csv", "--predictions", "scores.json", ...flags], { cwd });
    expect(runScore("--no-background")).toMatchObject({ samples: 2, metrics: { top1: 100 } });
    expect(runScore("--background", "idle")).toMatchObject({ samples: 3, metrics: { top1: 100 } });
  });

  test("gives a gap the split and person of the preceding segment", async () => {
    const rows = ["a.mp4,0,10,sit,ann,train", "a.mp4,50,60,sit,bo,val"];
    expect(await loadSegments(rows, {}, "video,Start (s),End (s),label,person,split")).toMatchObject({
      train: ["a.mp4 0-10 sit", "a.mp4 10-50 background"],
      validation: ["a.mp4 50-60 sit", "a.mp4 60-100 background"],
      groups: ["ann", "ann", "bo", "bo"],
    });
  });

  test("clamps segments to the video's duration, and keeps those of unreadable videos for validation", async () => {
    expect(
      await loadSegments(["a.mp4;0;120;sit", "empty.mp4;5;9;run", "gone.mp4;5;9;run", "frames;;;run"]),
    ).toMatchObject({
      train: ["a.mp4 0-100 sit", "empty.mp4 5-9 run", "gone.mp4 5-9 run", "frames run"],
      notes: [expect.stringMatching(/Truncated.*row 2/)],
    });
  });

  test.each([
    ["a.mp4;300;450;sit", /row 2: start is 300 s, but the duration of .* is 100.0 s/],
    ["a.mp4;9;5;sit", /end \(5\) must be after start \(9\)/],
    ["a.mp4;-1;5;sit", /"-1" is not a time/],
    ["a.mp4;0:75;99;sit", /"0:75" is not a time/],
    ["a.mp4;1;;sit", /end "" is not a time/],
    ["a.mp4;1,250;9;sit", /1.250 or 1250/],
    ["frames;1;2;sit", /not a video/],
  ])("rejects %j", (row, message) => expect(loadSegments([row])).rejects.toThrow(message));
});
