import type { ModelCard } from "../core/card.js";
import type { JobEventListener } from "../core/events.js";
import { range } from "../core/math.js";
import { fingerprint } from "../formats/fingerprint.js";
import { type KnownLeak, type LeakSummary, logLeaks, summarizeLeaks } from "./known-leaks.js";
import { type PerceptualHash, STORED_WORD_COUNT } from "./perceptual-hash.js";
import { createIdentityMatcher, type SampleIdentity } from "./sample-identity.js";

/** The identities of the samples that a model was trained on, as its card stores them. */
export type TrainingRecord = NonNullable<ModelCard["trainedOn"]>;

const HASH_BYTES = 4 * STORED_WORD_COUNT;

function encodeHashes(hashes: readonly (PerceptualHash | undefined)[]): string {
  // The people in one image share one hash object.
  const distinctHashes = [...new Set(hashes)].filter((hash) => hash !== undefined);
  const arrays = distinctHashes.map(({ buffer, byteOffset }) => new Uint8Array(buffer, byteOffset, HASH_BYTES));
  return Buffer.concat(arrays).toString("base64");
}

function decodeHashes(base64: string): PerceptualHash[] {
  const { buffer } = new Uint8Array(Buffer.from(base64, "base64"));
  const hashCount = Math.floor(buffer.byteLength / HASH_BYTES);
  return range(hashCount).map((index) => new Uint32Array(buffer, index * HASH_BYTES, STORED_WORD_COUNT));
}

/** A source may be a person's name, so a record has only its digest. */
function hashSourceName(identity: SampleIdentity): SampleIdentity {
  return { ...identity, source: identity.source && fingerprint([identity.source]) };
}

function decodeRecord({ sources, digests, sampleHashes, imageHashes }: TrainingRecord): SampleIdentity[] {
  const columns = { sampleHash: decodeHashes(sampleHashes), imageHash: decodeHashes(imageHashes) };
  const rowCount = Math.max(sources.length, digests.length, columns.sampleHash.length, columns.imageHash.length);
  // Each field matches independently, so the fields of one row need not belong to one sample.
  return range(rowCount).map((row) => ({
    source: sources[row],
    digest: digests[row],
    sampleHash: columns.sampleHash[row],
    imageHash: columns.imageHash[row],
  }));
}

/** Records `identities`, and the samples in `initRecord`, which the initial weights were trained on. */
export function createTrainingRecord(
  identities: readonly SampleIdentity[],
  initRecord?: TrainingRecord,
): TrainingRecord {
  const rows = [...identities.map(hashSourceName), ...(initRecord ? decodeRecord(initRecord) : [])];
  return {
    sources: [...new Set(rows.flatMap(({ source }) => source ?? []))],
    digests: [...new Set(rows.flatMap(({ digest }) => digest ?? []))],
    sampleHashes: encodeHashes(rows.map(({ sampleHash }) => sampleHash)),
    imageHashes: encodeHashes(rows.map(({ imageHash }) => imageHash)),
  };
}

/** The samples of an evaluated split, to be compared with training records. */
export interface EvaluatedSamples {
  /** The plural noun for the samples in messages, such as "clips". */
  readonly noun: string;
  readonly identities: readonly SampleIdentity[];
  /** The identities of the dataset's other samples, if they are known. */
  readonly otherIdentities?: readonly SampleIdentity[];
}

/**
 * Returns one leak if the model with `record` was trained on any evaluated sample, and otherwise none. Unrelated
 * datasets reuse names such as "video1", so sources count only if the model was trained on some content of this one.
 */
export function findTrainingLeaks(
  modelName: string,
  record: TrainingRecord | undefined,
  { noun, identities, otherIdentities = [] }: EvaluatedSamples,
): KnownLeak[] {
  if (!record) return [];
  const findMatchingField = createIdentityMatcher(decodeRecord(record));
  const hasKnownContent = (identity: SampleIdentity): boolean =>
    findMatchingField({ ...identity, source: undefined }) !== undefined;
  if (!identities.some(hasKnownContent) && !otherIdentities.some(hasKnownContent)) return [];
  const leakedCount = identities.filter((identity) => findMatchingField(hashSourceName(identity))).length;
  if (leakedCount === 0) return [];
  const samples = `${leakedCount} of the ${identities.length} evaluated ${noun}`;
  const description = `${modelName} was trained on ${samples}, or on their near-duplicates or sources, so scores will be too high.`;
  return [{ description, fraction: leakedCount / identities.length }];
}

/** Logs and returns the leaks for `eval`. `readSamples` decodes the split, so it is called only if a card has a record. */
export async function checkTrainingRecords(
  models: readonly { readonly path: string; readonly card: ModelCard }[],
  readSamples: () => Promise<EvaluatedSamples>,
  notify: JobEventListener,
): Promise<LeakSummary> {
  if (!models.some(({ card }) => card.trainedOn)) return {};
  const samples = await readSamples();
  const leaks = models.flatMap(({ path, card }) => findTrainingLeaks(path, card.trainedOn, samples));
  logLeaks(leaks, notify);
  return summarizeLeaks(leaks);
}
