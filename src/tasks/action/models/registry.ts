import { type ClipInput, IMAGENET_NORMALIZATION, type Normalization } from "../../../core/card.js";
import { formatSuggestion, UserError } from "../../../core/errors.js";
import { range } from "../../../core/math.js";
import { type Graph, type Node, SYMBOLIC } from "../../../graph/graph.js";
import { input } from "../../../graph/layers.js";
import type { Skeleton } from "../../../runtime/pose/skeleton.js";
import { buildI3d, FULL_WIDTH, TEMPORAL_UNITS } from "./i3d.js";
import { buildStgcnPlusPlus, buildTcn, MIN_STGCN_WIDTH } from "./keypoints.js";
import { buildTsmMobileNet } from "./mobilenet.js";
import { buildEdgeNet, buildInflatedResnet } from "./resnet.js";

const I3D_NAME_PATTERN = /^(?:(i3d|i2d)|(top|bottom)-i3d(?:-k(\d|1[01]))?)(?:-w([1-9]\d{0,2}))?$/;
const EDGENET_NAME_PATTERN = /^edgenet(?:-w([1-9]\d{0,2}))?$/;
const RESNET_NAME_PATTERN = /^resnet(18|50)$/;
const KEYPOINT_NAME_PATTERN = /^(tcn|stgcnpp)(?:-w([1-9]\d{0,2}))?$/;

export const TSM_MOBILENET = "tsm-mobilenetv2";
export const KEYPOINT_MODEL_NAMES = ["tcn", "stgcnpp"];
const EXAMPLE_NAMES = [
  TSM_MOBILENET,
  ...KEYPOINT_MODEL_NAMES,
  ..."edgenet-w16 i3d top-i3d bottom-i3d i2d top-i3d-k4 top-i3d-w16 resnet18 resnet50".split(" "),
];

export const isKeypointModel = (name: string): boolean => KEYPOINT_NAME_PATTERN.test(name);

function buildKeypointModel(name: string, clips: Node, classCount: number, skeleton: Skeleton): Graph {
  const [, family, widthText = FULL_WIDTH] = KEYPOINT_NAME_PATTERN.exec(name) ?? [];
  const width = Number(widthText);
  if (family === "tcn") return buildTcn(clips, classCount, width);
  if (!family) {
    throw new UserError(`--model ${name} is not a keypoint model. Use ${KEYPOINT_MODEL_NAMES.join(" or ")}.`);
  }
  if (width < MIN_STGCN_WIDTH) {
    throw new UserError(`--model ${name} is too narrow for its branches. Use stgcnpp-w${MIN_STGCN_WIDTH} or wider.`);
  }
  return buildStgcnPlusPlus(clips, classCount, width, skeleton);
}

/** The index in `TEMPORAL_UNITS` of the first 3D unit of Top-I3D, and of the first 2D unit of Bottom-I3D. */
const DEFAULT_BOUNDARY_INDEX = 6;

/** Selects the 3D units of each variant of I3D in Xie et al. (ECCV 2018). */
const TEMPORAL_UNIT_SELECTORS: Record<string, (boundaryIndex: number) => string[]> = {
  i3d: () => TEMPORAL_UNITS,
  i2d: () => [],
  top: (boundaryIndex) => TEMPORAL_UNITS.slice(boundaryIndex),
  bottom: (boundaryIndex) => TEMPORAL_UNITS.slice(0, boundaryIndex),
};

/** Builds the graph of the action model `name`. Clips [B, C, T, H, W] of any length T → `logits` [B, classCount]. */
export function buildActionModel(name: string, classCount: number, clipInput: ClipInput): Graph {
  const clips = input(clipInput.mean.length, SYMBOLIC, clipInput.height, clipInput.width);
  if (clipInput.stream === "keypoints") return buildKeypointModel(name, clips, classCount, clipInput.skeleton);
  if (isKeypointModel(name)) {
    throw new UserError(`--model ${name} takes keypoints, not ${clipInput.stream}. Pass --stream keypoints.`);
  }
  if (name === TSM_MOBILENET) return buildTsmMobileNet(clips, classCount);

  const resnetMatch = RESNET_NAME_PATTERN.exec(name);
  if (resnetMatch) return buildInflatedResnet(clips, classCount, Number(resnetMatch[1]) as 18 | 50);

  const edgeNetMatch = EDGENET_NAME_PATTERN.exec(name);
  if (edgeNetMatch) return buildEdgeNet(clips, classCount, Number(edgeNetMatch[1] ?? FULL_WIDTH));

  const i3dMatch = I3D_NAME_PATTERN.exec(name);
  if (!i3dMatch) throw new UserError(`Unknown action model "${name}". ${formatSuggestion(name, EXAMPLE_NAMES)}`);
  const [, uniformVariant, mixedVariant, boundaryIndex = DEFAULT_BOUNDARY_INDEX, stemWidth = FULL_WIDTH] = i3dMatch;
  const temporalUnits = TEMPORAL_UNIT_SELECTORS[uniformVariant ?? mixedVariant](Number(boundaryIndex));
  return buildI3d(clips, classCount, { temporalUnits, width: Number(stemWidth) });
}

/** Lists every architecture whose first convolution has `width` output channels. */
export function listActionModelNames(width = FULL_WIDTH): string[] {
  const mixedVariants = range(TEMPORAL_UNITS.length)
    .slice(1)
    .map((boundaryIndex) => (boundaryIndex === DEFAULT_BOUNDARY_INDEX ? "" : `-k${boundaryIndex}`))
    .flatMap((suffix) => [`top-i3d${suffix}`, `bottom-i3d${suffix}`]);
  const scalableNames = ["i3d", "i2d", ...mixedVariants, "edgenet"];
  if (width === FULL_WIDTH) return [...scalableNames, "resnet18", "resnet50", TSM_MOBILENET];
  return scalableNames.map((name) => `${name}-w${width}`);
}

export const isEdgeNet = (name: string): boolean => EDGENET_NAME_PATTERN.test(name);

/** Returns the input normalization with which the published weights of `name` were trained. */
export function getModelNormalization(name: string, stream: "rgb" | "flow"): Normalization {
  if (stream === "rgb" && !I3D_NAME_PATTERN.test(name)) return IMAGENET_NORMALIZATION;
  const halves = Array(stream === "rgb" ? 3 : 2).fill(0.5);
  return { channels: "rgb", mean: halves, std: halves };
}
