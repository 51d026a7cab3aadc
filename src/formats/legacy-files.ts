// The file rules of commit 48216e9, under which its saved runs resume: invalid UTF-8 is replaced with U+FFFD, a BMP
// image is unreadable, a .heif file is not an image, and of two images with one YOLO label file the last is read.
// Gait reads energy images as frames, detects neither OU-MVLP nor GREW, and keeps views that no two subjects share.
// The setting is process-wide, because every reader and loader thread of a job must agree on the samples.

import { getEnvironmentData, setEnvironmentData } from "node:worker_threads";

const SETTING_KEY = "lissom legacyFiles";

export function hasLegacyFileRules(): boolean {
  return getEnvironmentData(SETTING_KEY) === true;
}

/** Applies the `legacyFiles` key of a recipe to this thread and to threads that it starts, until disposal. */
export function applyFileRules({ legacyFiles = false }: { readonly legacyFiles?: boolean }): Disposable {
  const previousValue = hasLegacyFileRules();
  setEnvironmentData(SETTING_KEY, legacyFiles);
  return { [Symbol.dispose]: () => setEnvironmentData(SETTING_KEY, previousValue) };
}
