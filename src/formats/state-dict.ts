// Finds the model weights in a third-party checkpoint.

import { formatTruncatedList } from "../core/errors.js";
import type { NdArray } from "../core/ndarray.js";
import { FormatError, readBinary } from "./binary.js";
import { type Dict, isDict, isNdArray, Placeholder } from "./pickle-values.js";
import { parsePth, SAVE_STATE_DICT_HINT } from "./pth.js";
import { isSafetensors, parseSafetensors } from "./safetensors.js";

export interface StateDict {
  weights: Record<string, NdArray>;
  /** The checkpoint's other top-level keys, which identify the program that wrote it. Empty for a bare state dict. */
  otherKeys: string[];
  /** Present only for a safetensors file. */
  metadata?: Record<string, string>;
}

/** The keys under which training programs commonly store the weights, in order of preference. */
const STATE_DICT_KEYS = ["state_dict", "model_state_dict", "model_state", "model", "net", "network", "best_state_dict"];

/** `DataParallel` and `torch.compile` add these prefixes to every key. */
const WRAPPER_PREFIX = /^(module\.|_orig_mod\.){1,4}/;

/** Reads the weights of a PyTorch checkpoint or a safetensors file. The format is detected from the contents. */
export function readStateDict(path: string): Promise<StateDict> {
  return readBinary(path, "PyTorch or safetensors weights", async (bytes) => {
    if (!isSafetensors(bytes)) return extractStateDict(await parsePth(bytes));
    const { tensors, metadata } = parseSafetensors(bytes);
    return { weights: extractWeights(tensors), otherKeys: [], metadata };
  });
}

function extractStateDict(checkpoint: unknown): StateDict {
  if (!isDict(checkpoint)) throw createNoWeightsError([checkpoint]);
  const keys = Object.keys(checkpoint);
  // Many keys may refer to one dictionary, so each distinct value is searched only once.
  const tensorDicts = new Set([...new Set(Object.values(checkpoint))].filter(containsTensors));
  const candidateKeys = keys.filter((key) => tensorDicts.has(checkpoint[key]));
  if (candidateKeys.length === 0) {
    if (!containsTensors(checkpoint)) throw createNoWeightsError(Object.values(checkpoint));
    return { weights: extractWeights(checkpoint), otherKeys: keys.filter((key) => !isNdArray(checkpoint[key])) };
  }
  const preferredKey = STATE_DICT_KEYS.find((key) => candidateKeys.includes(key));
  if (!preferredKey && candidateKeys.length > 1) {
    const keyList = formatTruncatedList(candidateKeys);
    throw new FormatError(`it contains several state dicts (${keyList}). ${SAVE_STATE_DICT_HINT}`);
  }
  const weightsKey = preferredKey ?? candidateKeys[0];
  const weights = extractWeights(checkpoint[weightsKey] as Dict);
  return { weights, otherKeys: keys.filter((key) => key !== weightsKey) };
}

function containsTensors(value: unknown): boolean {
  return isDict(value) && Object.values(value).some(isNdArray);
}

function extractWeights(dict: Dict): Record<string, NdArray> {
  const tensors = Object.entries(dict).filter((entry): entry is [string, NdArray] => isNdArray(entry[1]));
  return Object.fromEntries(tensors.map(([key, tensor]) => [key.replace(WRAPPER_PREFIX, ""), tensor]));
}

function createNoWeightsError(values: unknown[]): FormatError {
  const hasModule = values.some((value) => value instanceof Placeholder && isDict(value.state) && value.state._modules);
  const contents = hasModule ? "a pickled nn.Module instead of a state dict" : "no named weights";
  return new FormatError(`it contains ${contents}. ${SAVE_STATE_DICT_HINT}`);
}
