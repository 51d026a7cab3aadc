import type { ModelCard } from "../core/card.js";
import { getInputSpec } from "../core/input-spec.js";
import { createNoiseArray, type NdArray } from "../core/ndarray.js";
import { countMacs, countParameters } from "../graph/count.js";
import type { Model } from "./model-file.js";

export interface ModelSize {
  readonly parameters: number;
  /** The multiply-accumulate operations of the convolutions for one sample, in billions. */
  readonly gmacs: number;
}

export function computeModelSize({ card, graph }: Omit<Model, "weights">): ModelSize {
  const macs = countMacs(graph, getInputSpec(card).frameCount);
  return { parameters: countParameters(graph), gmacs: macs / 1e9 };
}

export function formatModelSize({ parameters, gmacs }: ModelSize): string {
  return `${parameters.toLocaleString("en")} parameters, ${gmacs.toPrecision(3)} GMACs`;
}

/** Creates random uint8 pixels in the input shape of a card: [B, H, W, C], or [B, T, H, W, C] for clips. */
export function createNoiseInput(card: ModelCard, batchSize: number): NdArray {
  return createNoiseArray([batchSize, ...getInputSpec(card).shape]);
}
