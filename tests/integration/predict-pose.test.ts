import { createHash } from "node:crypto";
import { once } from "node:events";
import { copyFileSync, readdirSync, readFileSync, statSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { loadDetector, loadModel } from "lissom/runtime";
import Papa from "papaparse";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { predict, score } from "../../dist/api/index.js";
import { range } from "../../src/core/math.js";
import { readImage, writeImage } from "../../src/media/images.js";
import { writeVideo } from "../../src/media/video-writer.js";
import { runCli, spawnCli } from "../support/cli.js";
import { ARM_JOINTS, writeArmModel, writeYoloxModel } from "../support/onnx-networks.js";
import { writeTempFiles } from "../support/pose-data.js";
import { createArmScene, createBlankImage, fillRectangle, getArmJoints } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { readAllFrames, runFfmpeg } from "../support/video.js";
import "../support/warm-engine.js";

const model = writeArmModel();
const detector = writeYoloxModel();
const directory = createTempDirectory();
const [twoPeopleImage, cropImage, emptyImage, video] = ["007.png", "crop.png", "empty.png", "two.mp4"].map((name) =>
  join(directory, name),
);
const getFramePositions = (frame) => [60 + frame, 230 + frame];
await writeImage(twoPeopleImage, createArmScene([70, 240]));
await writeImage(cropImage, createArmScene([160], [0, 0, 0]));
await writeImage(emptyImage, createBlankImage(320, 192));
await writeVideo(
  video,
  range(30).map((frame) => createArmScene(getFramePositions(frame))),
  25,
);

const createBox = (x) => ({ x: x - 40, y: 16, width: 80, height: 160 });
const createCocoBox = (x) => Object.values(createBox(x));
const writeJsonFile = (content) => join(writeTempFiles({ "boxes.json": content }), "boxes.json");
const matchUserError = (message) => ({ name: "UserError", message: expect.stringMatching(message) });

/** Returns the x among `positions` at which an arm was drawn that matches all of `keypoints`. */
function findPosition({ keypoints }, positions = [70, 160, 240]) {
  const isNear = ([x, y], joint) => Math.hypot(keypoints[joint].x - x, keypoints[joint].y - y) < 6;
  return positions.find((centerX) => getArmJoints(centerX).every(isNear));
}
const findPositions = ({ results }) => results.map(({ people }) => people.map((person) => findPosition(person)));

describe("predict on images", () => {
  test("returns each detected person, one person for a crop, or none, as the runtime does", async () => {
    const draw = createTempDirectory();
    const prediction = await predict(model, directory, { detector, draw });
    expect(findPositions(prediction).map((positions) => positions.sort())).toEqual([[240, 70], [160], []]);
    expect(Math.abs(prediction.results[0].people[0].angles.left_elbow - 90)).toBeLessThan(6);
    const { data } = await readImage(join(draw, "007.png"));
    for (const x of [50, 220]) expect(data[3 * (90 * 320 + x)]).toBeGreaterThan(150);
    const options = { detector: await loadDetector(detector) };
    expect(await (await loadModel(model)).estimate(twoPeopleImage, options)).toEqual(prediction.results[0].people);
  });

  test.each([
    ["values", [240, 70].map((x) => ({ ...createBox(x), input: "007.png" }))],
    [
      "COCO results",
      writeJsonFile(
        [
          [7, 1, 240],
          [7, 1, 70],
          [7, 2, 160],
          [8, 1, 160],
        ].map(([image_id, category_id, x]) => ({ image_id, category_id, bbox: createCocoBox(x) })),
      ),
    ],
    [
      "COCO annotations",
      writeJsonFile({
        images: [{ id: 3, file_name: "C:\\shoot\\007.png" }],
        categories: [
          { id: 1, name: "dog" },
          { id: 5, name: "Person" },
        ],
        annotations: [
          [5, 240],
          [1, 160],
          [5, 70],
          [5, 160, 1],
        ].map(([category_id, x, iscrowd]) => ({ image_id: 3, category_id, bbox: createCocoBox(x), iscrowd })),
      }),
    ],
  ])("accepts boxes as %s", async (_, boxes) => {
    expect(findPositions(await predict(model, [twoPeopleImage, cropImage], { boxes }))).toEqual([[240, 70], []]);
  });

  test("ignores the boxes of a file with the same name in another directory", async () => {
    const boxes = [
      { ...createBox(70), input: "monday/007.png" },
      { ...createBox(240), input: twoPeopleImage },
    ];
    expect(findPositions(await predict(model, twoPeopleImage, { boxes }))).toEqual([[240]]);
  });

  test("logs the boxes that match no input", async () => {
    const boxes = ["007.png", "008.png"].map((input) => ({ ...createBox(70), input }));
    const onEvent = vi.fn();
    await predict(model, twoPeopleImage, { boxes, onEvent });
    expect(onEvent.mock.calls[0][0].text).toBe('The boxes of "008.png" match none of the inputs.');
  });

  test("writes COCO results that score accepts despite other image ids, and that are valid as boxes", async () => {
    const coco = join(createTempDirectory(), "results.json");
    const prediction = await predict(model, twoPeopleImage, { detector, coco });
    const createKeypoints = (x) => getArmJoints(x).flatMap((joint) => [...joint, 2]);
    const data = writeJsonFile({
      images: [
        { id: 7, file_name: "empty.png" },
        { id: 1, file_name: "007.png" },
      ],
      categories: [{ id: 1, keypoints: ARM_JOINTS }],
      annotations: [70, 240].map((x) => ({
        image_id: 1,
        category_id: 1,
        bbox: createCocoBox(x),
        keypoints: createKeypoints(x),
      })),
    });
    expect(JSON.parse(readFileSync(coco, "utf8")).map(({ image_id }) => image_id)).toEqual([7, 7]);
    expect((await score("pose", { data, predictions: coco })).metrics.ap50).toBeCloseTo(100);
    expect(findPositions(await predict(model, twoPeopleImage, { boxes: coco, coco, overwrite: true }))).toEqual(
      findPositions(prediction),
    );
  });
});

describe("predict with --repetitions and --csv", async () => {
  /** An off-center arm bends from 170° to 50° and back three times, and then leaves. */
  const createCurlFrame = (frame) => {
    const image = createBlankImage(320, 192);
    const angle = ((110 + 60 * Math.cos((2 * Math.PI * frame) / 20)) * Math.PI) / 180;
    const joints = [
      [230, 50],
      [230, 90],
      [230 + 40 * Math.sin(angle), 90 - 40 * Math.cos(angle)],
    ];
    for (const [joint, [x, y]] of joints.entries()) {
      if (frame < 64) fillRectangle(image, { x: x - 4, y: y - 4, width: 9, height: 9 }, [0, 0, 0].with(joint, 255));
    }
    return image;
  };
  const curls = join(createTempDirectory(), "curls.mp4");
  await writeVideo(curls, range(70).map(createCurlFrame), 20);

  test("counts without a detector, and writes a row for every frame", async () => {
    const csv = join(createTempDirectory(), "curls.csv");
    const [{ repetitions, people }] = (await predict(model, curls, { detector: "none", repetitions: true, csv }))
      .results;
    expect(repetitions.map(({ id, end }) => [id, Math.round(end)])).toEqual([
      [1, 1],
      [1, 2],
      [1, 3],
    ]);
    expect(Math.abs(repetitions[1].angles.left_elbow.range - 120)).toBeLessThan(15);
    const { data: rows, errors } = Papa.parse(readFileSync(csv, "utf8"), {
      header: true,
      dynamicTyping: true,
      skipEmptyLines: true,
    });
    expect([errors, rows.length, people.length]).toEqual([[], 70, 64]);
    expect(rows[10]).toMatchObject({
      input: curls,
      time: 0.5,
      left_wrist_x: expect.closeTo(people[10].keypoints[2].x, 1),
      left_elbow_angle: expect.closeTo(people[10].angles.left_elbow, 1),
    });
    expect(rows[69]).toMatchObject({ frame: 69, id: null, left_elbow_angle: null });
  });

  test("counts by an angle and two thresholds", () => {
    const { stdout } = runCli([
      "predict",
      model,
      curls,
      ..."--detector none --angle left_elbow --angle-thresholds 70,150".split(" "),
    ]);
    expect(stdout).toMatch(/3 repetitions\n.*\n +1 .*left_elbow/);
  });

  test.each([
    [curls, { angle: "left_knee", angleThresholds: [70, 150] }, /no angle "left_knee". Choose from left_elbow/],
    [curls, { angle: "left_elbow" }, /go together/],
    [curls, { angle: "left_elbow", angleThresholds: [150, 70] }, /first threshold must be lower/],
    [curls, { detector, minDetectionScore: 0.3 }, /--min-detection-score applies to tracking without a detector/],
    [curls, { csv: cropImage }, /already exists. Choose another --csv/],
    [cropImage, { repetitions: true }, /--repetitions applies to video/],
  ])("rejects invalid options %#", async (input, options, message) => {
    await expect(predict(model, input, options)).rejects.toMatchObject(matchUserError(message));
  });
});

describe("predict on a video", () => {
  test("assigns each person one track id, and draws every frame", async () => {
    const [draw, coco] = ["poses.mp4", "poses.json"].map((name) => join(createTempDirectory(), name));
    const [{ people, frames, frameRate }] = (await predict(model, video, { detector, draw, coco })).results;
    expect([people.length, frames, frameRate, people[59].time]).toEqual([60, 30, 25, 29 / 25]);
    const trackPositions = people.map(
      (person) => `${person.id} ${findPosition(person, getFramePositions(person.frame)) - person.frame}`,
    );
    expect([...new Set(trackPositions)].join()).toMatch(/^(1 60,2 230|1 230,2 60)$/);
    const overlayFrames = await readAllFrames({ path: draw });
    expect(overlayFrames).toHaveLength(30);
    expect(overlayFrames[29].data[3 * (70 * 320 + 69)]).toBeGreaterThan(100);
    expect(JSON.parse(readFileSync(coco, "utf8"))[59]).toMatchObject({ image_id: 29, track_id: 2 });
    await expect(predict(model, draw, { detector, draw })).rejects.toMatchObject(matchUserError(/which is an input/));

    const tracker = (await loadModel(model)).track({ detector: await loadDetector(detector) });
    for (const [index, image] of (await readAllFrames({ path: video })).entries()) {
      expect(people.filter(({ frame }) => frame === index)).toMatchObject(await tracker.next(image, index / 25));
    }
  });

  test.each([
    ["Ctrl+C", "SIGINT", -1],
    ["SIGTERM", "SIGTERM", 1],
  ])("removes the partial overlay video on %s", async (_, signal, sign) => {
    const longVideo = runFfmpeg(`-stream_loop 200 -i ${video} -c copy`, "long.mp4");
    const draw = createTempDirectory();
    const child = spawnCli(["predict", model, longVideo, "--detector", "none", "--draw", draw]);
    const getWrittenBytes = () => statSync(join(draw, "long.mp4.partial"), { throwIfNoEntry: false })?.size;
    await vi.waitUntil(getWrittenBytes, { timeout: 120_000, interval: 20 });
    process.kill(sign * child.pid, signal);
    expect(await once(child, "exit")).toEqual([null, signal]);
    expect(readdirSync(draw)).toEqual([]);
  });

  test("tracks only the person with an input box, from that box's frame", () => {
    const { stdout } = runCli([
      "predict",
      model,
      video,
      "--boxes",
      writeJsonFile([{ image_id: 5, bbox: createCocoBox(235) }]),
    ]);
    expect(stdout).toMatch(/30 frames.*\nperson .*\n *1 +0.20 +1.16 +25\n$/);
  });
});

describe("the default detector", () => {
  const path = "object_detection_yolox_2022nov.onnx";
  const bytes = readFileSync(detector);
  const entry = {
    type: "file",
    path,
    size: bytes.length,
    lfs: { oid: createHash("sha256").update(bytes).digest("hex") },
  };
  let hub;
  beforeEach(async () => {
    hub = createServer(({ url }, response) => {
      const endpoint = /opencv\/object_detection_yolox\/(\w+)/.exec(url)?.[1];
      response.end(
        endpoint === "resolve" ? bytes : JSON.stringify(endpoint === "tree" ? [entry] : { sha: "a".repeat(40) }),
      );
    }).listen(0, "127.0.0.1");
    await once(hub, "listening");
    vi.stubEnv("HF_ENDPOINT", `http://127.0.0.1:${hub.address().port}`);
    vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  });
  const disconnectHub = () => hub.removeAllListeners("request").on("request", ({ socket }) => socket.destroy());
  afterEach(() => {
    hub.close().closeAllConnections();
    vi.unstubAllEnvs();
  });

  test("is downloaded once", async () => {
    expect(findPositions(await predict(model, twoPeopleImage))[0]).toHaveLength(2);
    disconnectHub();
    expect(findPositions(await predict(model, twoPeopleImage))[0]).toHaveLength(2);
  });

  test("is an error if it is unavailable, for images too", async () => {
    vi.stubEnv("HF_HUB_OFFLINE", "1");
    await expect(predict(model, emptyImage)).rejects.toMatchObject(
      matchUserError(
        /default person detector is unavailable.*\nPass a YOLOX or Ultralytics ONNX file as --detector.*--boxes/,
      ),
    );
  });
});

test("predict returns no results for no inputs", async () => {
  expect(await predict(model, [], { detector, draw: createTempDirectory() })).toEqual({ results: [] });
});

const sameNameImage = join(createTempDirectory(), "007.png");
copyFileSync(twoPeopleImage, sameNameImage);

test.each([
  [twoPeopleImage, { boxes: [createBox(70)], detector }, /--boxes and --detector are mutually exclusive/],
  [twoPeopleImage, { boxes: [[1, 2, 3, 4]] }, /list of \{ x, y, width, height \}/],
  [
    twoPeopleImage,
    { boxes: writeJsonFile([{ image_id: 8, bbox: createCocoBox(70) }]) },
    /boxes.json: no box belongs to/,
  ],
  [[twoPeopleImage, sameNameImage], { boxes: [{ ...createBox(70), input: "007.png" }] }, /could belong to any of/],
  [
    twoPeopleImage,
    { boxes: ["a/007.png", "b/007.png"].map((input) => ({ ...createBox(70), input })) },
    /could be any of a.007/,
  ],
  [video, { boxes: writeJsonFile([{ image_id: "two", bbox: createCocoBox(70) }]) }, /zero-based frame index/],
  [twoPeopleImage, { detector: model }, /pose.onnx: its input is not .* YOLOX/],
  [twoPeopleImage, { detector: "missing.onnx" }, /missing.onnx: no such file/],
  [twoPeopleImage, { detector, coco: cropImage }, /crop.png already exists/],
  [video, { detector, draw: "poses.png" }, /Use the extension .mp4/],
  [twoPeopleImage, { detector, segmenter: detector }, /--segmenter does not apply/],
])("predict reports invalid options %#", async (inputs, options, message) => {
  await expect(predict(model, inputs, options)).rejects.toMatchObject(matchUserError(message));
});

test("PoseModel.estimate rejects a box of the wrong shape", async () => {
  const estimate = (await loadModel(model)).estimate(twoPeopleImage, { boxes: [[1, 2, 3, 4]] });
  await expect(estimate).rejects.toMatchObject(matchUserError(/is not a box/));
});

test("a tracker rejects a frame with no timestamp", async () => {
  const tracker = (await loadModel(model)).track({ detector: await loadDetector(detector) });
  await expect(tracker.next(twoPeopleImage)).rejects.toMatchObject(
    matchUserError(/frame time must be a finite .*seconds/),
  );
});
