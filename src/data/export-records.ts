// An ONNX export omits its model's training record, because the file is distributed, and the record grows with the
// dataset and holds hashes of people's images. The cache keeps the record under the digest of the exported weights.

import { existsSync } from "node:fs";
import { join } from "node:path";
import type { ModelCard } from "../core/card.js";
import { writeAtomically } from "../formats/files.js";
import { fingerprint } from "../formats/fingerprint.js";
import { readJson } from "../formats/text.js";
import { getCacheDirectory } from "../platform/cache.js";

/** `weightsFingerprint` is hashed again, because it is read from a file and must not name another directory. */
function getRecordPath(weightsFingerprint: string): string {
  return join(getCacheDirectory(), "training-records", `${fingerprint([weightsFingerprint])}.json`);
}

export async function saveExportRecord({ trainedOn }: ModelCard, weightsFingerprint: string): Promise<void> {
  if (trainedOn) await writeAtomically(getRecordPath(weightsFingerprint), [JSON.stringify(trainedOn)]);
}

/** Returns `exported` with the training record in its card, if it was exported with this cache directory. */
export async function restoreExportRecord<Exported extends { card: ModelCard; fingerprint: string }>(
  exported: Exported,
): Promise<Exported> {
  const path = getRecordPath(exported.fingerprint);
  return existsSync(path) ? { ...exported, card: { ...exported.card, trainedOn: await readJson(path) } } : exported;
}
