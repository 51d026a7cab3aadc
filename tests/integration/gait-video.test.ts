import { readFileSync } from "node:fs";
import { join } from "node:path";
import { loadModel, loadSegmenter } from "lissom/runtime";
import { expect, test, vi } from "vitest";
import { enroll, identify, predict } from "../../dist/api/index.js";
import { range } from "../../src/core/math.js";
import { writeImage } from "../../src/media/images.js";
import { writeVideo } from "../../src/media/video-writer.js";
import { writeGaitEnergyModel, writeHumanSegModel } from "../support/onnx-networks.js";
import { createTiledBackground, drawWalkingPerson } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { createRgbFrame } from "../support/video.js";
import "../support/warm-engine.js";

const model = writeGaitEnergyModel();
const segmenter = writeHumanSegModel();
const root = createTempDirectory();
const ANN = { height: 64 };
const BOB = { height: 44 };

async function writeTestVideo(name, drawFrame) {
  await writeVideo(join(root, name), range(18).map(drawFrame), 25);
  return join(root, name);
}

const createFrameRenderer = (person) => (frameIndex) =>
  drawWalkingPerson(createTiledBackground(), 20 + 5 * frameIndex, frameIndex, person);
const annVideo = await writeTestVideo("people/ann/1.mp4", createFrameRenderer(ANN));
await writeTestVideo("people/bob/monday/1.mp4", createFrameRenderer(BOB));
const panningVideo = await writeTestVideo("pan.mp4", (frameIndex) =>
  drawWalkingPerson(createTiledBackground(3 * frameIndex), 80, frameIndex + 2, BOB),
);

test("enroll reads subject directories of videos, and identify handles a moving camera with a segmenter", async () => {
  const gallery = join(createTempDirectory(), "people.gallery");
  const { people } = await enroll(model, join(root, "people"), { gallery });
  expect(people).toEqual(["ann", "bob"].map((person) => ({ person, walks: 1 })));
  await expect(enroll(model, [], { gallery })).rejects.toThrow(/The sequences: expected at least one path/);
  await expect(identify(model, panningVideo, { gallery })).rejects.toThrow(/pan.mp4: the camera moves/);
  const { results } = await identify(model, [panningVideo, annVideo], { gallery, segmenter });
  expect(results.map(({ person }) => person)).toEqual(["bob", "ann"]);
  await expect(enroll(model, annVideo, { gallery })).rejects.toThrow(/not in a subject directory.*--name/);
});

test("predict logs which of two sequences in a video it uses, and the runtime selects the same one", async () => {
  const twoSubjectVideo = await writeTestVideo("two.mp4", (frameIndex) => {
    const frame = drawWalkingPerson(createTiledBackground(), 150 - 3 * frameIndex, frameIndex, { height: 36 });
    return frameIndex > 2 ? drawWalkingPerson(frame, 4 * frameIndex, frameIndex, { height: 36 }) : frame;
  });
  const onEvent = vi.fn();
  const [{ embedding }] = (await predict(model, twoSubjectVideo, { segmenter, onEvent })).results;
  expect(onEvent.mock.calls[0][0].text).toMatch(
    /two.mp4 contains 2 gait sequences. .* at the right of the frame at 0.0 s/,
  );
  const options = { segmenter: await loadSegmenter(segmenter) };
  expect(await (await loadModel(model)).embed(twoSubjectVideo, options)).toEqual(embedding);
});

test("the runtime embeds frames from a fixed camera", async () => {
  const gaitModel = await loadModel(model);
  const embed = (person) => gaitModel.embed(range(18).map(createFrameRenderer(person)), { footage: true });
  const gallery = await gaitModel.gallery();
  gallery.enroll("ann", await embed(ANN));
  gallery.enroll("bob", await embed(BOB));
  expect(gallery.identify(await embed({ height: 46 })).person).toBe("bob");
});

test("predict rejects a video if the model requires skeletons", async () => {
  await expect(predict(writeGaitEnergyModel("skeleton+silhouette"), annVideo)).rejects.toThrow(/requires skeletons/);
});

test("a silhouette directory named like a video gives the same embedding from paths, bytes and blobs", async () => {
  const directory = join(createTempDirectory(), "walk.mp4");
  const files = range(4).map((frameIndex) => join(directory, `${frameIndex}.jpg`));
  for (const [frameIndex, file] of files.entries()) {
    const isBody = (x, y) => Math.hypot((x - 40) / (9 + frameIndex), (y - 40) / 30) < 1;
    await writeImage(
      file,
      createRgbFrame(80, 80, (x, y) => Array(3).fill(isBody(x, y) ? 255 : 0)),
    );
  }
  const [{ embedding }] = (await predict(model, directory)).results;
  const gaitModel = await loadModel(model);
  const bytes = files.map((file) => new Uint8Array(readFileSync(file)));
  for (const sequence of [
    files,
    bytes,
    bytes.map(({ buffer }) => buffer),
    bytes.map((frameBytes) => new Blob([frameBytes])),
  ]) {
    expect(await gaitModel.embed(sequence)).toEqual(embedding);
  }
});
