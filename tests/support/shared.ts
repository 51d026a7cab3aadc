import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";

/** This directory holds reference values and real data, whose licences do not allow them in the repository. */
const SHARED_DIRECTORY = join(import.meta.dirname, "../../../shared");

export const hasSharedData = existsSync(join(SHARED_DIRECTORY, "golden"));
export const getSharedPath = (path) => join(SHARED_DIRECTORY, path);
export const readSharedJson = (path) => JSON.parse(readFileSync(getSharedPath(path), "utf8"));
