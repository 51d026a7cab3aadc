import { existsSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { rethrowWithHint, UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import { assertPathsExist } from "../formats/files.js";
import { readJson } from "../formats/text.js";
import { fetchFromHub, getSiblingHubName, isHubName } from "../platform/hub.js";

/** The default model for pose prediction, and the default pose teacher on unlabelled data. */
export const DEFAULT_POSE_MODEL = "hf:usyd-community/vitpose-base-simple";

/** The file names of a model directory in Hugging Face's layout. A run directory has the same weights file. */
const CONFIG_FILE_NAME = "config.json";
const WEIGHTS_FILE_NAME = "model.safetensors";

export function assertOutputAvailable({ out, overwrite }: { readonly out: string; readonly overwrite: boolean }): void {
  if (existsSync(out) && !overwrite) {
    throw new UserError(`${out} already exists. Choose another --out, or pass --overwrite.`);
  }
}

/** Checks that the local paths among `names` exist. Hub names are checked only when they are downloaded. */
export function assertSourcesExist(names: readonly string[]): Promise<void> {
  return assertPathsExist(names.filter((name) => !isHubName(name)));
}

/** Returns the local weights file for `name`, which is a file, a directory in Hugging Face's layout, or a Hub name. */
export async function resolveModelFile(name: string, notify: JobEventListener = () => {}): Promise<string> {
  if (name === DEFAULT_POSE_MODEL) {
    const hint = `Pass another model (for distillation, with --teacher): a directory with ViTPose's ${CONFIG_FILE_NAME} and ${WEIGHTS_FILE_NAME}, or a model from \`lissom train pose\`.`;
    return fetchFromHub(name, notify).catch(rethrowWithHint("The default pose model", hint));
  }
  if (isHubName(name)) return fetchFromHub(name, notify);
  const weightsPath = join(name, WEIGHTS_FILE_NAME);
  if (!existsSync(weightsPath)) return name;
  if (existsSync(join(name, CONFIG_FILE_NAME))) return weightsPath;
  throw new UserError(`${name} is a run directory. Pass its model file, ${weightsPath}.`);
}

/** Reads the config.json in the same directory or Hub repository as the weights called `name`. */
export async function readModelConfig(name: string, notify: JobEventListener): Promise<unknown> {
  if (isHubName(name)) return readJson(await fetchFromHub(getSiblingHubName(name, CONFIG_FILE_NAME), notify));
  const configPath = join(dirname(await resolveModelFile(name)), CONFIG_FILE_NAME);
  if (existsSync(configPath)) return readJson(configPath);
  throw new UserError(`${name}: these weights require their ${CONFIG_FILE_NAME}. Put it in the same directory.`);
}

/** Returns the `pretrained` field of the card for the weights called `name`. */
export function getProvenance(name: string, licence?: string): { source: string; licence?: string } {
  const source = isHubName(name) ? name : basename(resolve(name));
  return { source, licence: licence ?? (name === DEFAULT_POSE_MODEL ? "Apache-2.0" : undefined) };
}
