import { formatSuggestion, UserError } from "../../../core/errors.js";
import type { Size } from "../../../core/geometry.js";
import { MODALITY_CHANNELS } from "../../../core/input-spec.js";
import { type Graph, type Node, SYMBOLIC } from "../../../graph/graph.js";
import { input } from "../../../graph/layers.js";
import { GAIT_INPUT_SIZE } from "../../../runtime/gait/silhouettes.js";
import type { Modality } from "../datasets/dataset.js";
import { buildGaitEnergy } from "./energy.js";
import { buildGaitGl, GAITGL_CONFIGS } from "./gaitgl.js";
import { buildGaitPart, GAITPART_STAGES } from "./gaitpart.js";
import { buildGaitSet } from "./gaitset.js";
import { EMBEDDING_DIM } from "./layers.js";
import { buildDeepGaitV2, buildGaitBase, buildSkeletonGait, type StageDepths } from "./resnet.js";
import { buildSwinGait } from "./swingait.js";

interface GaitArchitecture {
  readonly modality: Modality;
  /** The first stage's channel count. If it is present, a suffix can change it, as in "gaitbase-w16". */
  readonly defaultWidth?: number;
  /** Whether the name accepts a suffix for the embedding dimension, as in "gaitset-d128". */
  readonly hasVariableDim?: boolean;
  build(clips: Node, classCount: number, width: number, embeddingDim: number): Graph;
}

/** The first stage's channel count in the widest published models. */
export const FULL_WIDTH = 64;

const defineDeepGaitV2 = (...depths: StageDepths): GaitArchitecture => ({
  modality: "silhouette",
  defaultWidth: FULL_WIDTH,
  build: (clips, classCount, width) => buildDeepGaitV2(clips, classCount, width, depths),
});

const defineSkeletonGait = (...depths: StageDepths): GaitArchitecture => ({
  modality: "skeleton+silhouette",
  defaultWidth: FULL_WIDTH,
  build: (clips, classCount, width) => buildSkeletonGait(clips, classCount, width, depths),
});

const defineSwinGait = (...depths: StageDepths): GaitArchitecture => ({
  modality: "silhouette",
  build: (clips, classCount) => buildSwinGait(clips, classCount, depths),
});

const defineGaitGl = (size: keyof typeof GAITGL_CONFIGS, hasBnNeck = false): GaitArchitecture => ({
  modality: "silhouette",
  build: (clips, classCount) => buildGaitGl(clips, classCount, GAITGL_CONFIGS[size], hasBnNeck),
});

const ARCHITECTURES: Record<string, GaitArchitecture> = {
  gaitbase: { modality: "silhouette", defaultWidth: FULL_WIDTH, build: buildGaitBase },
  gaitenergy: { modality: "silhouette", defaultWidth: FULL_WIDTH, build: buildGaitEnergy },
  "deepgaitv2-10": defineDeepGaitV2(1, 1, 1, 1),
  "deepgaitv2-14": defineDeepGaitV2(1, 2, 2, 1),
  "deepgaitv2-22": defineDeepGaitV2(1, 4, 4, 1),
  "skeletongait++": defineSkeletonGait(1, 4, 4, 1),
  "skeletongait++-10": defineSkeletonGait(1, 1, 1, 1),
  swingait: defineSwinGait(1, 4, 4, 2),
  "swingait-small": defineSwinGait(1, 1, 2, 2),
  gaitset: {
    modality: "silhouette",
    defaultWidth: 32,
    hasVariableDim: true,
    build: (clips, _classCount, width, embeddingDim) => buildGaitSet(clips, width, embeddingDim),
  },
  gaitpart: { modality: "silhouette", build: (clips) => buildGaitPart(clips, GAITPART_STAGES.base) },
  "gaitpart-large": { modality: "silhouette", build: (clips) => buildGaitPart(clips, GAITPART_STAGES.large) },
  gaitgl: defineGaitGl("base"),
  "gaitgl-large": defineGaitGl("large"),
  "gaitgl-large-bnneck": defineGaitGl("large", true),
};

/** Lists each architecture's name. With `width`, it lists only those whose first stage can have that many channels. */
export function listGaitModelNames(width?: number, embeddingDim = EMBEDDING_DIM): string[] {
  if (width === undefined) return Object.keys(ARCHITECTURES);
  return Object.entries(ARCHITECTURES).flatMap(([name, { defaultWidth, hasVariableDim }]) => {
    if (!defaultWidth) return [];
    const dimSuffix = hasVariableDim && embeddingDim !== EMBEDDING_DIM ? `-d${embeddingDim}` : "";
    return `${name}${width === defaultWidth ? "" : `-w${width}`}${dimSuffix}`;
  });
}

const MAX_EMBEDDING_DIM = 1024;

/** Splits a name such as "gaitset-w16-d128" into the architecture's name and the values of its suffixes. */
function splitModelName(name: string): { baseName: string; width?: number; embeddingDim?: number } {
  const [, baseName, ...suffixes] = /^(.*?)(?:-w(\d+))?(?:-d(\d+))?$/s.exec(name) as RegExpExecArray;
  const [width, embeddingDim] = suffixes.map((digits) => (digits === undefined ? undefined : Number(digits)));
  return { baseName, width, embeddingDim };
}

function parseModelName(name: string): GaitArchitecture & { width: number; embeddingDim: number } {
  const { baseName, width, embeddingDim } = splitModelName(name);
  if (!Object.hasOwn(ARCHITECTURES, baseName)) {
    throw new UserError(`Unknown gait model "${name}". ${formatSuggestion(name, listGaitModelNames(width))}`);
  }
  const architecture = ARCHITECTURES[baseName];
  const createError = (problem: string): UserError => new UserError(`Invalid gait model "${name}": ${problem}.`);
  if (width !== undefined && !architecture.defaultWidth) {
    throw createError(
      `${baseName} has a fixed width. Remove "-w${width}", or choose from ${listGaitModelNames(16).join(", ")}`,
    );
  }
  if (embeddingDim !== undefined && !architecture.hasVariableDim) {
    throw createError(`${baseName} has a fixed embedding dimension. Remove "-d${embeddingDim}"`);
  }
  if (width !== undefined && (width < 1 || width > FULL_WIDTH)) {
    throw createError(`the width (${width}) must be from 1 to ${FULL_WIDTH}`);
  }
  if (embeddingDim !== undefined && (embeddingDim < 1 || embeddingDim > MAX_EMBEDDING_DIM)) {
    throw createError(`the embedding dimension (${embeddingDim}) must be from 1 to ${MAX_EMBEDDING_DIM}`);
  }
  return {
    ...architecture,
    width: width ?? architecture.defaultWidth ?? FULL_WIDTH,
    embeddingDim: embeddingDim ?? EMBEDDING_DIM,
  };
}

export function getModelModality(name: string): Modality {
  return parseModelName(name).modality;
}

/**
 * Builds the graph of the gait model `name`. Its input is clips [B, C, T, H, W]. Its outputs are `embeddings`
 * [B, D, P], the last feature maps as `features` and, except in GaitSet and GaitPart, `logits` [B, classCount, P].
 */
export function buildGaitModel(name: string, classCount: number, size: Size = GAIT_INPUT_SIZE): Graph {
  const { modality, width, embeddingDim, build } = parseModelName(name);
  const clips = input(MODALITY_CHANNELS[modality], SYMBOLIC, size.height, size.width);
  return build(clips, classCount, width, embeddingDim);
}
