import { createHash } from "node:crypto";
import type { ModelCard } from "../core/card.js";
import { getByteView, type NdArray } from "../core/ndarray.js";

/** Returns the first 16 hexadecimal digits of the SHA-256 of the concatenated `chunks`. */
export function fingerprint(chunks: Iterable<string | Uint8Array>): string {
  const hash = createHash("sha256");
  for (const chunk of chunks) hash.update(chunk);
  return hash.digest("hex").slice(0, 16);
}

export function fingerprintWeights(weights: Readonly<Record<string, NdArray>>): string {
  return fingerprint(
    Object.keys(weights)
      .sort()
      .flatMap((key) => [key, getByteView(weights[key])]),
  );
}

/** A pseudonym is "#" followed by the name's fingerprint. A name that is already a pseudonym is unchanged. */
function toPseudonym(name: string): string {
  return /^#[\da-f]{16}$/.test(name) ? name : `#${fingerprint([name])}`;
}

/** Replaces the subject names in a gait model's card with pseudonyms, because exported models are distributed. */
export function hashSubjectNames(card: ModelCard): ModelCard {
  if (card.task !== "gait" || !card.people) return card;
  const { train, validation, earlier } = card.people;
  const people = {
    train: train.map(toPseudonym),
    validation: validation.map(toPseudonym),
    earlier: earlier?.map(toPseudonym),
  };
  return { ...card, people };
}

/** Returns a predicate that tests whether a subject is in `names`, which may be pseudonyms. */
export function createSubjectMatcher(names: readonly string[] = []): (subjectName: string) => boolean {
  const pseudonyms = new Set(names.map(toPseudonym));
  return (subjectName) => pseudonyms.has(toPseudonym(subjectName));
}
