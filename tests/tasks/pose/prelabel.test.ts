import { describe, expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { findImageSourceName } from "../../../src/data/source-names.js";
import { createCocoDataset, createCvatLabels } from "../../../src/tasks/pose/prelabel/annotations.js";
import { planSampling, readSampledFrames } from "../../../src/tasks/pose/prelabel/candidates.js";
import { createFileNames } from "../../../src/tasks/pose/prelabel/file-names.js";
import { selectDiverseUncertain } from "../../../src/tasks/pose/prelabel/selection.js";
import { createBlankImage } from "../../support/scenes.js";
import { encodeClip } from "../../support/video.js";

describe("frame selection", () => {
  const createCandidate = (input, uncertainty, position, time) => ({
    input,
    time,
    uncertainty,
    descriptor: Float32Array.of(position),
  });
  const selectInputs = (candidates, count) => selectDiverseUncertain(candidates, count).map(({ input }) => input);

  test("takes the most uncertain frame of each cluster before a second frame of any", () => {
    const candidates = [0, 1, 2].flatMap((cluster) =>
      range(4).map((index) =>
        createCandidate(`${cluster}/${index}`, 0.1 * index + 0.01 * cluster, cluster + 0.01 * index),
      ),
    );
    expect(selectInputs(candidates, 1)).toEqual(["2/3"]);
    expect(selectInputs(candidates, 3)).toEqual(["0/3", "1/3", "2/3"]);
  });

  test("skips duplicates, even if fewer frames than requested remain", () => {
    const candidates = [createCandidate("a", 0.9, 0), createCandidate("copy", 0.8, 0), createCandidate("b", 0.1, 1)];
    expect(selectInputs(candidates, 3)).toEqual(["a", "b"]);
  });

  test("prefers a later frame to an adjacent one whose prediction jumped", () => {
    const candidates = [
      createCandidate("v", 0.9, 0, 0),
      createCandidate("v", 0.8, 1, 0.04),
      createCandidate("v", 0.7, 0.5, 5),
    ];
    expect(selectDiverseUncertain(candidates, 2).map(({ time }) => time)).toEqual([0, 5]);
  });

  test("samples a long video at a fixed step, with the index and time of each frame", async () => {
    const video = encodeClip(range(1200).map((frame) => createBlankImage(16, 16, frame % 8 === 4 ? 200 : 0)));
    const { frameStep, frameCount } = await planSampling([video], 5, () => {});
    expect([frameStep, frameCount]).toEqual([4, 300]);
    const frames = await Array.fromAsync(readSampledFrames(video, frameStep));
    expect(frames.map(({ frame, time, image }) => [frame, Math.round(25 * time), image.data[0] > 100])).toEqual(
      range(300).map((index) => [4 * index, 4 * index, index % 2 === 1]),
    );
  });
});

test("file names are unique, and have one source name for each video", () => {
  const videos = ["a/Clip.mp4", "b/clip.mov", "test.mp4", ".hidden: 1.mp4", `${"é".repeat(120)}.mp4`];
  const frames = videos.flatMap((input) => [3, 70].map((frame) => ({ input, frame })));
  const images = ["squat/frame_1.png", "squat/frame_2.png", "a/IMG_1.png", "b/img_1.jpg"];
  const names = createFileNames([...frames, ...images.map((input) => ({ input }))]);
  expect(names.slice(0, 3)).toEqual(["Clip_frame_000003.jpg", "Clip_frame_000070.jpg", "clip-2_frame_000003.jpg"]);
  expect(names.slice(-2)).toEqual(["IMG_1.jpg", "img_1-2.jpg"]);
  expect(names.map((name) => findImageSourceName(`images/default/${name}`))).toEqual([
    ...["clip", "clip-2", "test_video", "_hidden_ 1", "é".repeat(100), "squat"].flatMap((name) => [name, name]),
    undefined,
    undefined,
  ]);
});

describe("annotations", () => {
  const skeleton = { joints: ["nose", "neck", "hip", 'a "<b>"'], limbs: [[0, 1]] };
  const keypoints = [
    { x: 10.123, y: 20, score: 0.9 },
    { x: 30, y: 40, score: 0.1 },
    { x: 30, y: 95, score: 0.9 },
  ];
  const frames = [
    { size: { width: 100, height: 80 }, people: [{ box: { x: -10, y: 0, width: 60, height: 100 }, keypoints }] },
  ];

  test("uncertain, out-of-frame and added joints are unlabelled, at a position inside the image", () => {
    const { categories, annotations } = createCocoDataset(frames, ["a.jpg"], skeleton);
    expect(categories).toMatchObject([{ id: 1, name: "person", keypoints: skeleton.joints, skeleton: [[1, 2]] }]);
    expect(annotations).toMatchObject([
      { id: 1, image_id: 1, category_id: 1, iscrowd: 0, bbox: [0, 0, 50, 80], num_keypoints: 1 },
    ]);
    expect(annotations[0].keypoints).toEqual([10.12, 20, 2, 30, 40, 0, 30, 79, 0, 25, 40, 0]);
  });

  test("CVAT's template has the joints in order, with escaped names, and each limb", () => {
    const [{ name, type, sublabels, svg }] = createCvatLabels(frames, skeleton);
    expect([name, type, sublabels.map((sublabel) => sublabel.name)]).toEqual(["person", "skeleton", skeleton.joints]);
    expect([...svg.matchAll(/data-node-id="(\d)" data-label-name="([^"]*)"/g)].map(([, ...ids]) => ids.join())).toEqual(
      ["1,nose", "2,neck", "3,hip", "4,a &#34;&#60;b&#62;&#34;"],
    );
    expect(svg).toContain('data-type="edge" data-node-from="1" data-node-to="2"');
  });
});
