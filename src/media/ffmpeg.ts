// Runs ffmpeg and ffprobe from PATH, where `ensureFfmpeg` puts them.

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { open } from "node:fs/promises";
import { resolve } from "node:path";
import type { Readable, Writable } from "node:stream";
import { UserError } from "../core/errors.js";
import { rethrowWithPath } from "../formats/files.js";
import { MAX_PIXEL_COUNT, PIXEL_LIMIT_MESSAGE } from "./limits.js";

type FfmpegProgram = "ffmpeg" | "ffprobe";

/** Only self-contained containers are allowed, because playlists and scripts can open other files or URLs. */
const ALLOWED_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,gif,h264,hevc,m4v";
/** This many characters are kept from each end of stderr. */
const LOG_LENGTH_LIMIT = 2 ** 16;
const TERMINATION_SIGNALS = ["SIGINT", "SIGTERM", "SIGKILL"];

/** The time base of MPEG timestamps, in which the frame durations of common rates are integers. */
export const TICKS_PER_SECOND = 90_000;

export const NO_VIDEO_STREAM_MESSAGE = "it has no video stream";

/** A running ffmpeg or ffprobe. Disposing of it kills the process if it is still running. */
export class FfmpegProcess {
  readonly input: Writable;
  readonly output: Readable;
  /** What the process writes to `pipe:3`. */
  readonly sideOutput: Readable;
  /** Resolves on exit to whether the exit code is 0. Rejects if the process cannot start or is terminated. */
  readonly succeeded: Promise<boolean>;
  readonly #child: ChildProcessWithoutNullStreams;
  readonly #closed: Promise<unknown>;
  #logHead = "";
  #logTail = "";

  constructor(program: FfmpegProgram, child: ChildProcessWithoutNullStreams) {
    this.#child = child;
    this.input = child.stdin;
    this.output = child.stdout;
    this.sideOutput = child.stdio[3] as Readable;
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      if (this.#logHead.length < LOG_LENGTH_LIMIT) this.#logHead += text;
      else this.#logTail = (this.#logTail + text).slice(-LOG_LENGTH_LIMIT);
    });
    this.succeeded = new Promise((resolve, reject) => {
      child.on("close", (exitCode, signal) => {
        // Termination must not be reported as an unreadable file, which callers would skip. ffmpeg handles SIGINT
        // and SIGTERM itself, and then exits with code 255.
        const wasTerminated = signal
          ? TERMINATION_SIGNALS.includes(signal)
          : exitCode === 255 && /received signal \d/.test(this.log);
        if (wasTerminated) reject(new Error(`${program} was stopped by a signal.`));
        else resolve(exitCode === 0);
      });
      child.on("error", ({ message }) => reject(new UserError(`${message}. Video needs ${program} on PATH.`)));
    });
    this.#closed = this.succeeded.catch(() => false);
  }

  /** The beginning and the end of stderr so far. */
  get log(): string {
    return this.#logHead + this.#logTail;
  }

  async kill(): Promise<void> {
    this.#child.kill("SIGKILL");
    this.output.destroy();
    this.sideOutput.destroy();
    await this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.kill();
  }
}

export function spawnFfmpeg(program: FfmpegProgram, args: readonly string[]): FfmpegProcess {
  // These two variables are tuned for libtorch, and can break another program or increase its memory use.
  const { LD_PRELOAD, GLIBC_TUNABLES, ...inheritedEnv } = process.env;
  const env = { ...inheritedEnv, AV_LOG_FORCE_NOCOLOR: "1" };
  const child = spawn(program, ["-hide_banner", ...args], { env, stdio: ["pipe", "pipe", "pipe", "pipe"] });
  return new FfmpegProcess(program, child);
}

/** Adds the `file:` protocol, so that ffmpeg never parses `path` as an option or a URL. */
export function toFileArgument(path: string): string {
  return `file:${resolve(path)}`;
}

async function isEmptyFile(path: string): Promise<boolean> {
  await using file = await open(path);
  const { bytesRead } = await file.read(new Uint8Array(1));
  return bytesRead === 0;
}

/** Returns the arguments that open `path` and no file or URL that it refers to. Throws if it is unreadable or empty. */
export async function createInputArguments(path: string): Promise<string[]> {
  if (await isEmptyFile(path).catch(rethrowWithPath(path))) throw createUnreadableVideoError(path, "the file is empty");
  const allowlists = ["-protocol_whitelist", "file", "-format_whitelist", ALLOWED_FORMATS];
  return [...allowlists, "-max_pixels", `${MAX_PIXEL_COUNT}`, "-i", toFileArgument(path)];
}

export function createUnreadableVideoError(path: string, reason: string): UserError {
  return new UserError(`${path}: cannot be read as a video (${reason}). Replace or remove it.`);
}

/** Returns the first error in a `log` that was written with `-loglevel level+…`, without ffmpeg's prefixes. */
export function parseFirstError(log: string): string {
  return /\[(?:error|fatal)\] (?:file:.*: )?(.*)/.exec(log)?.[1].trim() ?? "ffmpeg exited without an error message";
}

/** Returns the reason for a read failure, replacing ffmpeg's wording in the common cases. */
export function parseFailureReason(log: string): string {
  if (/exceeds specified max pixel|Picture size \S+ is invalid|Rescaled value/.test(log)) return PIXEL_LIMIT_MESSAGE;
  if (/matches no streams/.test(log)) return NO_VIDEO_STREAM_MESSAGE;
  if (/moov atom not found/.test(log)) return "it is truncated, or is not a video";
  if (/not on whitelist/.test(log)) return "it has an unsupported format, such as a playlist, an image or audio";
  return parseFirstError(log);
}
