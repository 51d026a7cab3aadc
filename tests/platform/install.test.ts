import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createReadStream, mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { afterEach, expect, test, vi } from "vitest";
import { doctor } from "../../src/api/tools.js";
import { ensureCachedDirectory } from "../../src/platform/cache.js";
import { ensureFfmpeg } from "../../src/platform/install/ffmpeg.js";
import { runCli, spawnCli } from "../support/cli.js";
import { createTempDirectory } from "../support/temp-directory.js";

afterEach(() => vi.unstubAllEnvs());

test("ensureCachedDirectory calls create once for concurrent callers", async () => {
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  const create = vi.fn(async (directory) => {
    mkdirSync(directory);
    await setTimeout(100);
  });
  const [first, second] = await Promise.all([
    ensureCachedDirectory("entry", create),
    ensureCachedDirectory("entry", create),
  ]);
  expect([first, create.mock.calls.length]).toEqual([second, 1]);
});

test("ensureCachedDirectory deletes the output of an interrupted create", async () => {
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  const createThenThrow = async (directory) => {
    mkdirSync(directory);
    writeFileSync(join(directory, "partial"), "");
    throw new Error("interrupted");
  };
  await expect(ensureCachedDirectory("entry", createThenThrow)).rejects.toThrow("interrupted");
  expect(readdirSync(await ensureCachedDirectory("entry", async (directory) => mkdirSync(directory)))).toEqual([
    ".finished",
  ]);
});

/** Writes executable shell scripts, and returns their directory. */
function writeShellScripts(scripts) {
  const directory = createTempDirectory();
  for (const [name, script] of Object.entries(scripts)) {
    writeFileSync(join(directory, name), `#!/bin/sh\n${script}`, { mode: 0o755 });
  }
  return directory;
}

const writeFailingProgram = (name, message) => writeShellScripts({ [name]: `echo ${message} >&2; exit 1` });

test.each([
  [
    "an invalid LIBTORCH",
    () => ({ LIBTORCH: createTempDirectory() }),
    /LIBTORCH: .* has no include and lib directories/,
  ],
  ["no installer", () => ({ LIBTORCH: "", PATH: "" }), /Install micromamba, conda or pip.*, or set LIBTORCH/],
  [
    "a Python without pip",
    () => ({ LIBTORCH: "", PATH: writeFailingProgram("python3", "no pip") }),
    /Install .* or pip/,
  ],
  [
    "no network",
    () => ({ LIBTORCH: "", PATH: writeFailingProgram("conda", "offline") }),
    /Check the network.*offline/s,
  ],
  [
    "a compiler that fails",
    () => ({ PATH: writeFailingProgram("c++", "too old"), CXX: "" }),
    /update the compiler.*too old/s,
  ],
  ["an invalid CXX", () => ({ CXX: "absent++" }), /set CXX.*absent\+\+ could not be started/s],
  ["no compiler", () => ({ PATH: "", CXX: "" }), /needs a C\+\+23 compiler/],
])("doctor reports %s with a hint", (_, createEnvironment, expectedHint) => {
  const { status, stderr } = runCli(["doctor"], {
    env: { ...process.env, LISSOM_CACHE: createTempDirectory(), ...createEnvironment() },
  });
  expect(stderr).toMatch(expectedHint);
  expect(status).toBe(2);
});

/** Makes `name` the only program on PATH. Its child holds a FIFO open, so the stream lasts as long as that child. */
function stubHangingProgram(name) {
  const pipe = join(createTempDirectory(), "pipe");
  execFileSync("mkfifo", [pipe]);
  vi.stubEnv("PATH", writeShellScripts({ [name]: `(echo started; exec /bin/sleep 600) > "${pipe}" & wait` }));
  vi.stubEnv("CXX", "");
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  if (name === "conda") vi.stubEnv("LIBTORCH", "");
  const stream = createReadStream(pipe);
  return { started: once(stream, "data"), ended: once(stream.resume(), "end") };
}

test.each(["conda", "c++"])("an abort signal terminates %s and its children", async (name) => {
  const { started, ended } = stubHangingProgram(name);
  const controller = new AbortController();
  void started.then(() => controller.abort("abort reason"));
  await expect(doctor({ signal: controller.signal })).rejects.toBe("abort reason");
  await ended;
});

test.each([
  ["demo", "SIGINT"],
  ["doctor", "SIGKILL"],
])("an installer is terminated when %s receives %s", async (command, signal) => {
  const { started, ended } = stubHangingProgram("conda");
  const child = spawnCli([command]);
  await started;
  child.kill(signal);
  expect(await Promise.all([once(child, "exit"), ended])).toEqual([[null, signal], []]);
});

test("ensureFfmpeg uses the ffmpeg on PATH only if its version is supported", async () => {
  function stubFfmpegVersion(version) {
    const directory = writeShellScripts({ ffmpeg: `echo ffmpeg version ${version}`, ffprobe: "" });
    vi.stubEnv("PATH", directory);
    return join(directory, "ffmpeg");
  }
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  const ffmpegPath = stubFfmpegVersion("10.0");
  expect(await ensureFfmpeg(() => {})).toBe(ffmpegPath);
  stubFfmpegVersion("4.4.2");
  await expect(ensureFfmpeg(() => {})).rejects.toThrow(/needs ffmpeg 5.1 or later.* install micromamba/);
});
