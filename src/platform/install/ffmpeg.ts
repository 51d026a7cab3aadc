import { mkdir, symlink } from "node:fs/promises";
import { delimiter, join } from "node:path";
import { compareNatural } from "../../core/collections.js";
import type { JobEventListener } from "../../core/events.js";
import { ensureCachedDirectory } from "../cache.js";
import { findProgram, runProgram } from "../subprocess.js";
import { createCondaCommands, runInstallCommands } from "./package-manager.js";

const PINNED_VERSION = "9.0.2";
const MIN_VERSION = "5.1";
/** Holds symlinks to ffmpeg and ffprobe only, because conda's `bin` on PATH would shadow the user's programs. */
const SYMLINK_DIRECTORY = "links";

const versionChecksByPath = new Map<string, Promise<boolean>>();

/** A development build reports a commit instead of a release number, and is assumed to be recent enough. */
function isSupportedVersion(versionOutput: string): boolean {
  const release = /^ffmpeg version n?(\d+\.\d+)/.exec(versionOutput)?.[1];
  return !release || compareNatural(release, MIN_VERSION) >= 0;
}

async function findSystemFfmpeg(): Promise<string | undefined> {
  const ffmpegPath = findProgram("ffmpeg");
  if (!ffmpegPath || !findProgram("ffprobe")) return undefined;
  const isSupported = await versionChecksByPath.getOrInsertComputed(ffmpegPath, () =>
    runProgram(ffmpegPath, ["-version"]).then(isSupportedVersion, () => false),
  );
  return isSupported ? ffmpegPath : undefined;
}

function formatInstallHint(hasInstaller: boolean): string {
  const command = process.platform === "darwin" ? "brew install ffmpeg" : "sudo apt install ffmpeg";
  const alternative = hasInstaller ? "check the network and try again" : "install micromamba or conda";
  return `Video needs ffmpeg ${MIN_VERSION} or later, with ffprobe. Install it (${command}), or ${alternative}.`;
}

async function installFfmpeg(onEvent: JobEventListener): Promise<string> {
  const directory = await ensureCachedDirectory(`ffmpeg-${PINNED_VERSION}`, async (prefix) => {
    const commands = createCondaCommands(prefix, [`ffmpeg=${PINNED_VERSION}=lgpl*`]);
    await runInstallCommands(commands, `ffmpeg ${PINNED_VERSION}`, formatInstallHint, onEvent);
    await mkdir(join(prefix, SYMLINK_DIRECTORY));
    for (const name of ["ffmpeg", "ffprobe"])
      await symlink(join("../bin", name), join(prefix, SYMLINK_DIRECTORY, name));
  });
  const symlinkDirectory = join(directory, SYMLINK_DIRECTORY);
  const otherEntries = (process.env.PATH ?? "").split(delimiter).filter((entry) => entry && entry !== symlinkDirectory);
  process.env.PATH = [symlinkDirectory, ...otherEntries].join(delimiter);
  return join(symlinkDirectory, "ffmpeg");
}

/**
 * Returns the path of the ffmpeg on PATH, or else installs a pinned version in the cache and prepends it to PATH.
 * Call it before starting worker threads that read video, because each thread copies the environment.
 */
export async function ensureFfmpeg(onEvent: JobEventListener): Promise<string> {
  return (await findSystemFfmpeg()) ?? installFfmpeg(onEvent);
}
