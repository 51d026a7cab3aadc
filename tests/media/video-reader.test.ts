import { once } from "node:events";
import { copyFileSync, mkdirSync, readFileSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { availableParallelism } from "node:os";
import { dirname, join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { range } from "../../src/core/math.js";
import { probeVideo } from "../../src/media/video-probe.js";
import { readVideo } from "../../src/media/video-reader.js";
import { getSharedPath, hasSharedData } from "../support/shared.js";
import { createTempDirectory } from "../support/temp-directory.js";
import {
  computeMaxColorError,
  createRgbFrame,
  encodeClip,
  getPixelColor,
  readAllFrames,
  runFfmpeg,
} from "../support/video.js";

/** Each frame's gray level encodes its index. */
const createIndexedFrames = (count) =>
  range(count).map((index) => createRgbFrame(32, 32, () => Array(3).fill(6 * index + 10)));
const readFrameIndices = async (...request) =>
  (await readAllFrames(...request)).map((frame) => Math.abs(Math.round((getPixelColor(frame)[1] - 10) / 6)));
const getFrameSize = ({ width, height }) => [width, height];

describe("readVideo geometry", () => {
  const markerFrame = createRgbFrame(64, 32, (x, y) => (x < 32 && y < 16 ? [255, 255, 255] : [0, 0, 0]));
  const CORNERS = { topLeft: [0.2, 0.2], topRight: [0.8, 0.2], bottomRight: [0.8, 0.8], bottomLeft: [0.2, 0.8] };
  const findBrightCorners = (frame) =>
    Object.keys(CORNERS).filter((name) => getPixelColor(frame, ...CORNERS[name])[1] > 128);

  /** Patches the track's display matrix, as a phone sets it. ffmpeg's option for this differs between versions. */
  function setRotationMatrix(path, degrees) {
    const bytes = readFileSync(path);
    const [cos, sin] = [Math.cos, Math.sin].map((part) => Math.round(part((degrees * Math.PI) / 180)) << 16);
    const matrix = bytes.indexOf("tkhd") + 44;
    for (const [index, value] of [cos, sin, 0, -sin, cos].entries()) bytes.writeInt32BE(value, matrix + 4 * index);
    writeFileSync(path, bytes);
    return path;
  }

  test.each([
    [0, "topLeft", [64, 32]],
    [90, "topRight", [32, 64]],
    [180, "bottomRight", [64, 32]],
    [270, "bottomLeft", [32, 64]],
  ])("applies a rotation of %d°", async (degrees, corner, size) => {
    const [frame] = await readAllFrames({ path: setRotationMatrix(encodeClip([markerFrame]), degrees) });
    expect([findBrightCorners(frame), getFrameSize(frame)]).toEqual([[corner], size]);
  });

  test.each([
    ["3/2", 0, undefined, [96, 32]],
    ["1/2", 0, undefined, [64, 64]],
    ["3/2", 90, undefined, [32, 96]],
    ["3/2", 90, 15, [15, 45]],
  ])("corrects a pixel aspect ratio of %s at %d° with shortSide %s", async (ratio, degrees, shortSide, size) => {
    const path = setRotationMatrix(encodeClip([markerFrame], { options: `-vf setsar=${ratio}` }), degrees);
    expect((await readAllFrames({ path }, { shortSide })).map(getFrameSize)).toEqual([size]);
  });
});

describe("readVideo and probeVideo timing", () => {
  test.each(["mp4", "mkv", "avi", "ts"])(
    "yields each frame of a .%s once, and only those in the time range",
    async (extension) => {
      const path = encodeClip(createIndexedFrames(40), {
        name: `clip.${extension}`,
        options: "-g 12 -sc_threshold 1000000000",
      });
      expect(await readFrameIndices({ path })).toEqual(range(40));
      expect(await probeVideo(path)).toEqual({ durationSeconds: expect.closeTo(1.6), frameRate: 25 });
      expect(await readFrameIndices({ path, start: 0.6, end: 0.8 })).toEqual([15, 16, 17, 18, 19]);
      expect(await readFrameIndices({ path, end: 0.08 })).toEqual([0, 1]);
      expect(await readFrameIndices({ path, start: 1.52, end: 9 })).toEqual([38, 39]);
    },
  );

  test.each(["mts", "mpg"])("seeks between keyframes in an unindexed .%s", async (extension) => {
    // Noise makes each frame fill a packet and so have its own timestamp, as in camera video.
    const path = runFfmpeg(
      "-f lavfi -i testsrc=s=64x48:d=18,noise=alls=60:allf=t -c:v mpeg2video -q:v 1 -g 50 -bf 2",
      `camera.${extension}`,
    );
    const frames = await readAllFrames({ path });
    for (const start of [1, 17]) {
      const expected = frames.slice(25 * start, 25 * start + 5);
      expect(await readAllFrames({ path, start, end: start + 0.2 }, { frameRate: 25 })).toEqual(expected);
    }
  });

  test("resamples 60 fps to the requested frameRate", async () => {
    const path = encodeClip(createIndexedFrames(12), { rate: 60 });
    expect(await readFrameIndices({ path }, { frameRate: 30 })).toEqual([0, 2, 4, 6, 8, 10]);
  });

  test("converts a variable frame rate to a constant one only if frameRate is set", async () => {
    const options = "-vf select='not(between(n,3,5))' -fps_mode passthrough";
    const path = encodeClip(createIndexedFrames(8), { rate: 10, options });
    expect(await readFrameIndices({ path })).toEqual([0, 1, 2, 6, 7]);
    expect(await readFrameIndices({ path }, { frameRate: 10 })).toEqual([0, 1, 2, 2, 2, 2, 6, 7]);
  });

  test("keeps a single frame when resampling to a lower frame rate", async () => {
    expect(
      await readFrameIndices({ path: encodeClip(createIndexedFrames(1), { rate: 60 }) }, { frameRate: 5 }),
    ).toEqual([0]);
  });

  test("excludes a longer audio stream from the duration", async () => {
    const path = runFfmpeg(
      `-i ${encodeClip(createIndexedFrames(10))} -f lavfi -i sine=d=3 -c:v copy -c:a flac`,
      "long.mkv",
    );
    expect((await probeVideo(path)).durationSeconds).toBeCloseTo(0.4);
  });

  test("reports the mean frame rate if the header overstates it", async () => {
    const path = encodeClip(createIndexedFrames(11), {
      name: "camera.mkv",
      options: "-vf setpts=2*PTS -fps_mode passthrough",
    });
    expect(await probeVideo(path)).toEqual({ durationSeconds: expect.closeTo(0.88), frameRate: 12.5 });
  });

  test("rejects an empty time range", async () => {
    const path = encodeClip(createIndexedFrames(10));
    await expect(readAllFrames({ path, start: 5 })).rejects.toThrow(
      /clip.mp4 \(5 s to its end\).* ends before that start/,
    );
    await expect(readAllFrames({ path, start: 0.2, end: 0.1 })).rejects.toThrow(/end is not after its start/);
  });
});

describe("readVideo tone-maps 10-bit HDR to the SDR color", () => {
  // ITU-R BT.2100's transfer functions, from linear light as a fraction of 1,000 nits to the signal.
  function encodePq(light) {
    const power = (light / 10) ** 0.1593017578125;
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375;
  }
  function encodeHlg(light) {
    const scene = light ** (1 / 1.2);
    return scene <= 1 / 12 ? Math.sqrt(3 * scene) : 0.17883277 * Math.log(12 * scene - 0.28466892) + 0.55991073;
  }
  const BT709_TO_BT2020 = [
    [0.6274, 0.3293, 0.0433],
    [0.0691, 0.9195, 0.0114],
    [0.0164, 0.088, 0.8956],
  ];

  test.each([
    ["smpte2084", encodePq],
    ["arib-std-b67", encodeHlg],
  ])("%s", async (transfer, toSignal) => {
    const color = [200, 120, 70];
    const light = color.map((level) => 0.203 * (level / 255) ** 2.4);
    const [r, g, b] = BT709_TO_BT2020.map((row) =>
      toSignal(row.reduce((sum, weight, k) => sum + weight * light[k], 0)),
    );
    const y = 0.2627 * r + 0.678 * g + 0.0593 * b;
    const levels = [64 + 876 * y, 512 + (896 * (b - y)) / 1.8814, 512 + (896 * (r - y)) / 1.4746];
    const planes = Uint16Array.from(levels.flatMap((level, k) => Array(k ? 256 : 1024).fill(Math.round(level))));
    const tags = `-vf setparams=range=tv:colorspace=bt2020nc:color_primaries=bt2020:color_trc=${transfer}`;
    const source = "-f rawvideo -pixel_format yuv420p10le -video_size 32x32 -i pipe:0";
    const frames = await readAllFrames({ path: runFfmpeg(`${source} ${tags} -c:v ffv1`, "hdr.mkv", planes) });
    expect(frames).toHaveLength(1);
    expect(computeMaxColorError(getPixelColor(frames[0]), color)).toBeLessThanOrEqual(3);
  });
});

describe("readVideo input handling", () => {
  function writeTempFile(name, content) {
    const path = join(createTempDirectory(), name);
    writeFileSync(path, content);
    return path;
  }

  function createTruncatedVideo(name, options) {
    const path = runFfmpeg(`-f lavfi -i testsrc=s=96x64:d=2 -c:v mpeg4 -q:v 1 ${options}`, name);
    truncateSync(path, statSync(path).size >> 1);
    return path;
  }

  function createPlaylist() {
    const path = join(dirname(encodeClip(createIndexedFrames(2))), "list.mp4");
    writeFileSync(path, "ffconcat version 1.0\nfile clip.mp4\n");
    return path;
  }

  test.each([
    ["a missing file", () => join(createTempDirectory(), "none.mp4"), "no such file"],
    ["an empty file", () => writeTempFile("empty.mp4", ""), "the file is empty"],
    ["text", () => writeTempFile("text.mp4", "not a video"), "is not a video"],
    ["an audio-only file", () => runFfmpeg("-f lavfi -i sine=d=0.2", "sound.mp4"), "no video stream"],
    ["an MP4 truncated before its index", () => createTruncatedVideo("cut.mp4", ""), "truncated"],
    ["an MP4 truncated after its index", () => createTruncatedVideo("cut.mp4", "-movflags +faststart"), "truncated"],
    ["a truncated Matroska file", () => createTruncatedVideo("cut.mkv", ""), "truncated"],
    ["a truncated AVI", () => createTruncatedVideo("cut.avi", ""), "truncated"],
    ["a playlist", createPlaylist, "unsupported format"],
  ])("rejects %s with the path and the reason", async (_, createFile, reason) => {
    const path = createFile();
    const message = expect.stringMatching(new RegExp(`^${path}: .*${reason}`));
    await expect(readAllFrames({ path })).rejects.toMatchObject({ name: "UserError", message });
  });

  test.each(["-i.mp4", "pipe:0", "file://clip.mp4", "concat:a.mp4|b.mp4", "%03d [é] 'x'.mp4"])(
    "treats %s as a file name",
    async (path) => {
      const clip = encodeClip(createIndexedFrames(3));
      const originalDirectory = process.cwd();
      onTestFinished(() => process.chdir(originalDirectory));
      process.chdir(createTempDirectory());
      mkdirSync(dirname(path), { recursive: true });
      copyFileSync(clip, path);
      expect([await readFrameIndices({ path }), (await probeVideo(path)).frameRate]).toEqual([[0, 1, 2], 25]);
    },
  );

  test("reads a URL-like path from disk, and never follows a playlist to a server or another file", async () => {
    let connectionCount = 0;
    const server = createServer((socket) => socket.destroy(void connectionCount++)).listen(0, "127.0.0.1");
    await once(server, "listening");
    const clip = encodeClip(createIndexedFrames(3));
    const originalDirectory = process.cwd();
    onTestFinished(() => server.close(process.chdir(originalDirectory)));
    process.chdir(dirname(clip));
    const url = `http://127.0.0.1:${server.address().port}/clip.mp4`;
    mkdirSync(dirname(url), { recursive: true });
    copyFileSync(clip, url);
    expect([await readFrameIndices({ path: url }), (await probeVideo(url)).frameRate]).toEqual([[0, 1, 2], 25]);

    const formatHlsPlaylist = (entry) => `#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n${entry}\n#EXT-X-ENDLIST\n`;
    for (const text of [formatHlsPlaylist(url), formatHlsPlaylist(clip), "ffconcat version 1.0\nfile clip.mp4\n"]) {
      writeFileSync("list.m3u8", text);
      await expect(readAllFrames({ path: "list.m3u8" })).rejects.toThrow("unsupported format");
      await expect(probeVideo("list.m3u8")).rejects.toThrow("unsupported format");
    }
    expect(connectionCount).toBe(0);
  });

  test("rejects frames over the pixel limit, before or after aspect ratio correction", async () => {
    const stored = runFfmpeg("-f lavfi -i testsrc=s=32x32:d=0.04 -c:v png", "oversized.avi");
    const bytes = readFileSync(stored);
    for (const offset of [4, 8]) bytes.writeUInt32BE(16_000, bytes.indexOf("IHDR") + offset);
    writeFileSync(stored, bytes);
    const stretched = runFfmpeg(
      "-f lavfi -i color=s=1024x1024:d=0.04 -vf setsar=sar=250:max=250 -c:v mjpeg",
      "wide.mov",
    );
    for (const path of [stored, stretched]) await expect(readAllFrames({ path })).rejects.toThrow("250 million pixels");
  });

  test("releases the decoder slot when iteration ends early", async () => {
    const path = runFfmpeg("-f lavfi -i testsrc=s=96x64:d=4 -c:v mpeg4", "long.mp4");
    async function readFirstFrameWidth() {
      for await (const frame of readVideo({ path })) return frame.width;
    }
    const readers = range(availableParallelism() + 3);
    expect(await Promise.all(readers.map(readFirstFrameWidth))).toEqual(readers.map(() => 96));
  });
});

test.skipIf(!hasSharedData).each([
  ["originals/hmdb51/RATRACE_wave_f_nm_np1_fr_goo_37.avi", 72, [560, 240]],
  ["originals/hmdb51/SchoolRulesHowTheyHelpUs_wave_f_nm_np1_ba_med_0.avi", 74, [320, 240]],
  ["originals/hmdb51/TrumanShow_wave_f_nm_np1_fr_med_26.avi", 48, [432, 240]],
  ["originals/ucf101/v_Basketball_g01_c01.avi", 141, [320, 240]],
  ["originals/ucf101/v_SoccerJuggling_g23_c01.avi", 240, [320, 240]],
  ["originals/ucf101/v_SoccerJuggling_g24_c01.avi", 251, [320, 240]],
  ["awkward/decord/flipping_a_pancake.mkv", 310, [426, 240]],
  ["awkward/decord/unordered.mov", 4, [50, 50]],
  ["awkward/decord/video_0.mov", 3, [568, 320]],
  ["awkward/decord/video_90.mov", 3, [320, 568]],
  ["awkward/decord/video_180.mov", 3, [568, 320]],
  ["awkward/decord/video_270.mov", 3, [320, 568]],
  ["awkward/mmaction2/part_0.mp4", 32, [455, 256]],
  ["awkward/mmaction2/test.avi", 164, [320, 240]],
  ["awkward/mmaction2/test.mp4", 300, [455, 256]],
])("readVideo decodes %s to %d frames of size %j", async (name, count, size) => {
  const frames = await readAllFrames({ path: getSharedPath(`data/action/${name}`) });
  expect(frames.map(getFrameSize)).toEqual(Array(count).fill(size));
});
