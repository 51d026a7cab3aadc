import { spawn } from "node:child_process";
import { readdirSync, statSync, truncateSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { afterEach, expect, test, vi } from "vitest";
import { createTempDirectory } from "../support/temp-directory.js";

afterEach(() => vi.unstubAllEnvs());

/** Imports the frame cache with fresh module state, as a new thread would, under a limit of `limitBytes`. */
async function importFrameCache(limitBytes = 1e9, cacheDirectory = createTempDirectory()) {
  vi.stubEnv("LISSOM_CACHE", cacheDirectory);
  vi.stubEnv("LISSOM_CACHE_GB", String(limitBytes / 1e9));
  vi.resetModules();
  const frameDirectory = join(cacheDirectory, "frames");
  const setLastUsedTime = (key, seconds) => utimesSync(join(frameDirectory, key), seconds, seconds);
  return { ...(await import("../../src/data/frame-cache.js")), cacheDirectory, frameDirectory, setLastUsedTime };
}

const createFrame = (value, width = 10) => ({
  width,
  height: 5,
  channels: 2,
  data: new Uint8Array(width * 10).fill(value),
});
async function* generateFrames(count) {
  for (let index = 0; index < count; index++) yield createFrame(index);
}

test("readCachedFrames returns frames in the requested order, from a file that only its owner can read", async () => {
  const { writeCachedFrames, readCachedFrameCount, readCachedFrames, frameDirectory } = await importFrameCache();
  expect([await readCachedFrameCount("a"), await readCachedFrames("a", [0])]).toEqual([undefined, undefined]);
  expect(await writeCachedFrames("a", generateFrames(9))).toBe(9);
  expect(await readCachedFrameCount("a")).toBe(9);
  expect(await readCachedFrames("a", [8, 0, 3, 3])).toEqual([8, 0, 3, 3].map((value) => createFrame(value)));
  expect(await readCachedFrames("a", [9])).toBeUndefined();
  expect([frameDirectory, join(frameDirectory, "a")].map((path) => statSync(path).mode & 0o777)).toEqual([
    0o700, 0o600,
  ]);
});

test("computeFrameCacheKey changes with the settings, and with a file's size and mtime", async () => {
  const { computeFrameCacheKey } = await importFrameCache();
  const file = join(createTempDirectory(), "clip.mp4");
  await expect(computeFrameCacheKey([file], {})).rejects.toThrow(/clip.mp4: no such file/);
  writeFileSync(file, "one");
  const keys = [await computeFrameCacheKey([file], { size: 64 }), await computeFrameCacheKey([file], { size: 96 })];
  expect(await computeFrameCacheKey([file], { size: 64 })).toBe(keys[0]);
  utimesSync(file, 5, 5);
  keys.push(await computeFrameCacheKey([file], { size: 64 }));
  writeFileSync(file, "three");
  utimesSync(file, 5, 5);
  keys.push(await computeFrameCacheKey([file], { size: 64 }));
  expect(new Set(keys).size).toBe(4);
});

test("a dataset larger than the cache keeps the same entries cached in every epoch", async () => {
  const { writeCachedFrames, readCachedFrameCount, frameDirectory } = await importFrameCache(3500);
  for (const _epoch of [1, 2]) {
    for (const key of "abcde")
      expect((await readCachedFrameCount(key)) ?? (await writeCachedFrames(key, generateFrames(10)))).toBe(10);
    expect(readdirSync(frameDirectory).sort()).toEqual(["a", "b", "c"]);
  }
});

test("eviction removes the least recently used entry that this process has not read", async () => {
  const earlierProcess = await importFrameCache(3500);
  for (const [key, seconds] of Object.entries({ a: 1, b: 3, c: 2 })) {
    await earlierProcess.writeCachedFrames(key, generateFrames(10));
    earlierProcess.setLastUsedTime(key, seconds);
  }
  const { writeCachedFrames, readCachedFrames, frameDirectory } = await importFrameCache(
    3500,
    earlierProcess.cacheDirectory,
  );
  await readCachedFrames("a", [0]);
  await writeCachedFrames("d", generateFrames(10));
  expect(readdirSync(frameDirectory).sort()).toEqual(["a", "b", "d"]);
});

test("aligned gait sequences count toward the same cache limit", async () => {
  const { writeCachedFrames, frameDirectory, cacheDirectory } = await importFrameCache(1100);
  await writeCachedFrames("a", generateFrames(10));
  const { getOrComputeFrames } = await import("../../src/tasks/gait/datasets/files.js");
  await getOrComputeFrames([import.meta.filename], true, async () => crypto.getRandomValues(new Uint8Array(200)));
  expect([readdirSync(cacheDirectory), readdirSync(frameDirectory)]).toEqual([["frames"], ["a"]]);
});

test("readCachedFrameCount treats a corrupt entry as a cache miss", async () => {
  const { writeCachedFrames, readCachedFrameCount, frameDirectory } = await importFrameCache();
  await writeCachedFrames("a", generateFrames(4));
  for (const size of [300, 3]) {
    truncateSync(join(frameDirectory, "a"), size);
    expect(await readCachedFrameCount("a")).toBeUndefined();
  }
});

test("writeCachedFrames leaves no file if the source fails, changes shape or is empty", async () => {
  const { writeCachedFrames, frameDirectory } = await importFrameCache();
  async function* generateWithLastFrame(createLastFrame) {
    yield* generateFrames(3);
    yield createLastFrame();
  }
  const failDecoding = () => Promise.reject(new Error("truncated"));
  const createWiderFrame = () => createFrame(0, 11);
  await expect(writeCachedFrames("a", generateWithLastFrame(failDecoding))).rejects.toThrow("truncated");
  expect(await writeCachedFrames("b", generateWithLastFrame(createWiderFrame))).toBe(4);
  expect(await writeCachedFrames("c", generateFrames(0))).toBe(0);
  expect(readdirSync(frameDirectory)).toEqual([]);
});

test("writeCachedFrames tolerates a disabled or unwritable cache, but rejects an invalid LISSOM_CACHE_GB", async () => {
  const file = join(createTempDirectory(), "file");
  writeFileSync(file, "");
  expect(await (await importFrameCache(1e9, file)).writeCachedFrames("a", generateFrames(3))).toBe(3);
  const { writeCachedFrames, readCachedFrameCount } = await importFrameCache(0);
  expect([await writeCachedFrames("a", generateFrames(3)), await readCachedFrameCount("a")]).toEqual([3, undefined]);
  vi.stubEnv("LISSOM_CACHE_GB", "20GB");
  await expect(writeCachedFrames("a", generateFrames(3))).rejects.toThrow(/LISSOM_CACHE_GB is "20GB"/);
});

/** Caches 200 frames of 100 bytes in a child process, after the shell command `ulimitCommand`. */
function writeInChildProcess(ulimitCommand = "") {
  const script = `
    import { writeCachedFrames } from ${JSON.stringify(join(import.meta.dirname, "../../dist/data/frame-cache.js"))};
    process.on("SIGXFSZ", () => {});
    const frames = Array.from({ length: 200 }, (_, value) => (${createFrame})(value));
    console.log(await writeCachedFrames("a", frames));`;
  const command = [process.execPath, "--input-type=module", "-e", script];
  return text(spawn("sh", ["-c", `${ulimitCommand} exec "$@"`, "sh", ...command]).stdout).then(JSON.parse);
}

test("two processes can write the same entry concurrently", async () => {
  const { readCachedFrames, frameDirectory } = await importFrameCache();
  expect(await Promise.all([writeInChildProcess(), writeInChildProcess()])).toEqual([200, 200]);
  expect([readdirSync(frameDirectory), await readCachedFrames("a", [199])]).toEqual([["a"], [createFrame(199)]]);
});

test("a write that fails midway, as on a full disk, leaves no file", async () => {
  const { frameDirectory } = await importFrameCache();
  expect([await writeInChildProcess("ulimit -f 8;"), readdirSync(frameDirectory)]).toEqual([200, []]);
});

test("eviction never removes files that the cache did not write", async () => {
  const { writeCachedFrames, frameDirectory, setLastUsedTime, cacheDirectory } = await importFrameCache();
  await writeCachedFrames("a", generateFrames(10));
  writeFileSync(join(frameDirectory, "0001.jpg"), "a user's file");
  for (const name of ["a", "0001.jpg"]) setLastUsedTime(name, 5);
  await (await importFrameCache(0, cacheDirectory)).writeCachedFrames("b", generateFrames(10));
  expect(readdirSync(frameDirectory)).toEqual(["0001.jpg"]);
});
