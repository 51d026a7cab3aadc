// Files on the Hugging Face Hub, which are named hf:owner/name[/path][@revision].

import { mkdir } from "node:fs/promises";
import { basename, join, posix } from "node:path";
import { rethrowAsUserError, UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import { fingerprint } from "../formats/fingerprint.js";
import { ensureCachedDirectory } from "./cache.js";
import type { HubFile } from "./hub-download.js";
import { findOfflineVariable } from "./hub-settings.js";

const HUB_NAME_PATTERN = /^hf:(\w[\w.-]*\/\w[\w.-]*)((?:\/[^/\\@]+)*)(?:@(\w.*))?$/;

export function isHubName(name: string): boolean {
  return name.startsWith("hf:");
}

function parseHubName(name: string): HubFile {
  const [, repo, path, revision = "main"] = HUB_NAME_PATTERN.exec(name) ?? [];
  if (!repo || /\/\.\.?(\/|$)/.test(path)) {
    throw new UserError(
      `${name}: invalid Hub name; write hf:owner/name or hf:owner/name/path/to/file, optionally followed by @revision.`,
    );
  }
  return { name, repo, path: path.slice(1) || "model.safetensors", revision };
}

/** Returns the Hub name of `fileName` in the same directory and revision as `name`. */
export function getSiblingHubName(name: string, fileName: string): string {
  const { repo, path, revision } = parseHubName(name);
  return `hf:${posix.join(repo, posix.dirname(path), fileName)}${revision === "main" ? "" : `@${revision}`}`;
}

/**
 * Returns the local path of a Hub file. The first download is cached and never checked for updates, so a resumed
 * run reads the same bytes, with or without a network.
 */
export async function fetchFromHub(name: string, onEvent: JobEventListener): Promise<string> {
  const file = parseHubName(name);
  const cacheKey = fingerprint([`${file.path}@${file.revision}`]);
  const directory = await ensureCachedDirectory(join("hub", file.repo, cacheKey), async (outputDirectory) => {
    const offlineVariable = findOfflineVariable();
    if (offlineVariable) {
      throw new UserError(
        `${name}: it is not in the cache, and ${offlineVariable} disables downloads. Unset it, or pass a local file.`,
      );
    }
    // The Hub client is slow to load and few commands need it, so it is imported lazily.
    const { downloadHubFile } = await import("./hub-download.js");
    await mkdir(outputDirectory);
    const outputPath = join(outputDirectory, basename(file.path));
    await downloadHubFile(file, { outputPath, partialDirectory: `${outputDirectory}.partial` }, onEvent);
  }).catch(rethrowAsUserError);
  return join(directory, basename(file.path));
}
