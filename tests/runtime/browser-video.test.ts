import { readFileSync } from "node:fs";
import { join } from "node:path";
import { build } from "esbuild";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { range } from "../../src/core/math.js";
import { startServer } from "../../src/launcher/server.js";
import { writeVideo } from "../../src/media/video-writer.js";
import { CHROMIUM, launchChromium, openPage } from "../support/chromium.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { computeMaxColorError, createRgbFrame, getPixelColor, readAllFrames, runFfmpeg } from "../support/video.js";

const GRAY_STEP = 10;

/** Returns a frame's size, and the gray levels of its top-left and bottom-right corners in units of `GRAY_STEP`. */
const summarizeFrame = (frame) => [
  frame.width,
  frame.height,
  ...[0.1, 0.9].map((fraction) => Math.round(getPixelColor(frame, fraction, fraction)[1] / GRAY_STEP)),
];

describe.skipIf(!CHROMIUM)("in Chromium, decodeVideo", () => {
  const source = join(createTempDirectory(), "ramp.mp4");
  let page;
  let site;
  beforeAll(async () => {
    // The top-left quadrant shows the frame's index, and the rest is black.
    const frames = range(25).map((index) =>
      createRgbFrame(48, 32, (x, y) => Array(3).fill(x < 24 && y < 16 ? GRAY_STEP * index : 0)),
    );
    await writeVideo(source, frames, 25);
    const stdin = {
      contents:
        'export { decodeVideo } from "lissom/runtime"; export { decodeImage } from "../../src/runtime/browser/media.js";',
      resolveDir: import.meta.dirname,
    };
    const buildOptions = { bundle: true, format: "esm", external: ["onnxruntime-web"], write: false };
    const { outputFiles } = await build({ stdin, ...buildOptions });
    const routes = {
      "/": async () => '<link rel="icon" href="data:,">',
      "/runtime.js": async () => outputFiles[0].text,
    };
    site = await startServer(new Map(Object.entries(routes)), 0);
    ({ page } = await openPage(await launchChromium(), site.url));
    await page.evaluate('import("/runtime.js").then((module) => Object.assign(globalThis, module))');
  });
  afterAll(() => Promise.all([page.context().browser().close(), site.close()]));

  async function decodeInBrowser(bytes, frameRate = 25) {
    const { frames, fractions } = await page.evaluate(
      async ([bytes, frameRate]) => {
        const fractions = [];
        const options = { frameRate, onProgress: (fraction) => fractions.push(fraction) };
        const encodeFrame = ({ image }) => ({ ...image, data: image.data.toBase64() });
        return {
          frames: await Array.fromAsync(decodeVideo(new File([bytes], "clip"), options), encodeFrame),
          fractions,
        };
      },
      [new Uint8Array(bytes), frameRate],
    );
    return { frames: frames.map((frame) => ({ ...frame, data: Buffer.from(frame.data, "base64") })), fractions };
  }

  test.each([
    ["H.264 MP4 at a lower frame rate", "-c copy", "a.mp4", 10],
    ["H.264 MP4 at a higher frame rate", "-c copy", "a.mp4", 30],
    ["fragmented MP4", "-c copy -movflags frag_keyframe+empty_moov", "a.mp4", 25],
    ["MOV with non-square pixels", "-c copy -aspect 3:1", "a.mov", 25],
    ["H.264 Matroska", "-c copy", "a.mkv", 25],
    ["live VP8 WebM", "-c:v libvpx -crf 4 -b:v 1M -r 30 -frames:v 30 -g 10 -live 1", "a.webm", 30],
    ["VP9 WebM with audio", "-f lavfi -i sine=d=1 -map 1 -map 0 -c:v libvpx-vp9 -lossless 1", "a.webm", 25],
  ])("yields the frames that ffmpeg does, for %s", async (_, options, name, frameRate) => {
    const path = runFfmpeg(`-i ${source} ${options}`, name);
    const { frames, fractions } = await decodeInBrowser(readFileSync(path), frameRate);
    const expectedFrames = await readAllFrames({ path }, { frameRate });
    // The clip lasts one second. At its end, ffmpeg may yield one frame more or fewer.
    expect(frames).toHaveLength(frameRate);
    const summarize = (clip) => clip.slice(0, frameRate - 1).map(summarizeFrame);
    expect(summarize(frames)).toEqual(summarize(expectedFrames));
    expect(fractions).toEqual([...new Set([...fractions, 1])].sort((a, b) => a - b));
  });

  test("decodeImage gives a VideoFrame the pixels that a canvas does", async () => {
    const [actual, expected] = await page.evaluate(async () => {
      const planes = Uint8Array.from({ length: 6 * 6 * 1.5 }, (_, index) => (index < 36 ? 40 + 5 * index : 110));
      const frame = new VideoFrame(planes, { format: "I420", codedWidth: 6, codedHeight: 6, timestamp: 0 });
      const images = [frame, await createImageBitmap(frame)];
      return Array.fromAsync(images, async (image) => [...(await decodeImage(image)).data]);
    });
    expect(actual).toHaveLength(6 * 6 * 3);
    expect(computeMaxColorError(actual, expected)).toBeLessThanOrEqual(1);
  });

  test("omits the frames that an edit list trims", async () => {
    const { frames } = await decodeInBrowser(readFileSync(runFfmpeg(`-ss 0.4 -i ${source} -c copy`, "a.mp4")));
    expect(frames.map((frame) => summarizeFrame(frame)[2])).toEqual(range(25).slice(10));
  });

  test("applies the track's rotation", async () => {
    const bytes = readFileSync(source);
    // The matrix follows 40 bytes of the track header. This one is a quarter turn clockwise, as a phone writes it.
    const matrixOffset = bytes.indexOf("tkhd") + 44;
    for (const [index, value] of [0, 1, 0, -1, 0].entries()) bytes.writeInt32BE(value << 16, matrixOffset + 4 * index);
    const frame = (await decodeInBrowser(bytes)).frames[20];
    expect([frame.width, frame.height, Math.round(getPixelColor(frame, 0.9, 0.1)[1] / GRAY_STEP)]).toEqual([
      32, 48, 20,
    ]);
  });

  test("names the file, the time and the cause of a failure", async () => {
    const convert = (options, name) => readFileSync(runFfmpeg(`-i ${source} ${options}`, name));
    for (const [bytes, message] of [
      [
        convert("-c copy -movflags faststart", "a.mp4").subarray(0, -20),
        /clip: .* after 0\.\d s \(the file is truncated/,
      ],
      [convert("-c copy -live 1", "a.mkv").subarray(0, -5), /after 0\.\d s \(the file is truncated/],
      [convert("-c:v mpeg4", "a.mp4"), /as a video \(it has no decoder for mp4v/],
      [convert("-c:v mpeg4", "a.avi"), /not an MP4, MOV, WebM or MKV file/],
    ]) {
      await expect(decodeInBrowser(bytes)).rejects.toThrow(message);
    }
  });
});
