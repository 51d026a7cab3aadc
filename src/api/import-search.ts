// Chooses the input size and the channel order of an imported model by its score on labelled data.

import { maxBy } from "es-toolkit";
import type { ModelCard } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { computeArea, type Size } from "../core/geometry.js";
import { UnknownInputSizeError } from "../models/input-size.js";

/** The import options that a file may leave undetermined. */
export interface InputOptions {
  readonly size?: Size;
  readonly channels?: "rgb" | "bgr";
}

export interface InputSearch<Model extends { readonly card: ModelCard }> {
  /** The model's path or Hub name, for messages. */
  readonly name: string;
  /** The sizes to try, in order, if the file and the options do not determine one. */
  readonly sizes: readonly Size[];
  /** Returns the other channel order to try for the model with `card`, if there is one. */
  findOtherChannels(card: ModelCard): InputOptions["channels"];
  convertModel(options: InputOptions): Promise<Model>;
  scoreModel(model: Model): Promise<number>;
}

interface Candidate<Model> {
  readonly model: Model;
  readonly size?: Size;
  readonly score: number;
}

/** A tie selects the earlier candidate. */
function findBestCandidate<Model>(candidates: readonly Candidate<Model>[]): Candidate<Model> | undefined {
  return maxBy(candidates, ({ score }) => score);
}

/**
 * Whether a size between `size` and the best one so far has less than half of the best score. Accuracy decreases with
 * the distance from the training size, so `size` would score lower still.
 */
function canSkipSize(size: Size, candidates: readonly Candidate<{ readonly card: ModelCard }>[]): boolean {
  const best = findBestCandidate(candidates);
  if (!best) return false;
  const bestArea = computeArea(best.model.card.input);
  return candidates.some(({ model, score }) => {
    const area = computeArea(model.card.input);
    return score < best.score / 2 && (area - bestArea) * (computeArea(size) - area) > 0;
  });
}

/** Scores the model at each of `sizes` that its architecture accepts, or only at its own size if that is determined. */
async function scoreSizes<Model extends { readonly card: ModelCard }>({
  sizes,
  convertModel,
  scoreModel,
}: InputSearch<Model>): Promise<Candidate<Model>[]> {
  const modelAtKnownSize = await convertModel({}).catch((error) => {
    if (!(error instanceof UnknownInputSizeError)) throw error;
  });
  if (modelAtKnownSize) return [{ model: modelAtKnownSize, score: await scoreModel(modelAtKnownSize) }];

  const candidates: Candidate<Model>[] = [];
  const conversionErrors: UserError[] = [];
  for (const size of sizes) {
    if (canSkipSize(size, candidates)) continue;
    const model = await convertModel({ size }).catch((error) => {
      if (!(error instanceof UserError)) throw error;
      conversionErrors.push(error);
    });
    if (model) candidates.push({ model, size, score: await scoreModel(model) });
  }
  if (candidates.length === 0) throw conversionErrors[0];
  return candidates;
}

/** Returns the model with the best-scoring size, in the better channel order. */
export async function searchInputFormat<Model extends { readonly card: ModelCard }>(
  search: InputSearch<Model>,
): Promise<Model> {
  let best = findBestCandidate(await scoreSizes(search)) as Candidate<Model>;
  const channels = search.findOtherChannels(best.model.card);
  if (channels) {
    const model = await search.convertModel({ size: best.size, channels });
    const score = await search.scoreModel(model);
    if (score > best.score) best = { model, score };
  }
  if (best.score > 0) return best.model;
  throw new UserError(
    `${search.name} scores 0 on --data with every input format. Check its joints or classes and its normalization, ` +
      "or pass --size and --channels instead of --data.",
  );
}
