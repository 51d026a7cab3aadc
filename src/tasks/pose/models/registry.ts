import { formatSuggestion, UserError } from "../../../core/errors.js";
import type { Size } from "../../../core/geometry.js";
import type { Graph, Node } from "../../../graph/graph.js";
import { input } from "../../../graph/layers.js";
import type { ResnetDepth } from "../../../models/resnet.js";
import { VIT_PATCH_SIZE, VIT_SIZES, type VitConfig } from "../../../models/vit.js";
import { buildStackedHourglass, type HourglassConfig } from "./hourglass.js";
import { buildHrnet } from "./hrnet.js";
import { buildMobileNetPose } from "./mobilenet.js";
import { buildPyraNet } from "./pyranet.js";
import { buildSimpleBaseline } from "./resnet.js";
import { buildSimpleVitPose, buildVitPose } from "./vitpose.js";

interface ModelFamily {
  /** Matches the family's model names, and captures their numeric parameters. */
  readonly pattern: RegExp;
  /** The ratio of the input size to the size of the smallest feature map. The input size must be a multiple of it. */
  readonly stride: number;
  build(image: Node, jointCount: number, parameters: number[]): Graph;
}

function parseHourglassConfig(
  [stackCount, channelCount, blocksPerUnit]: number[],
  minChannelCount: number,
): HourglassConfig {
  if (channelCount % 4 !== 0 || channelCount < minChannelCount || channelCount > 2048 || stackCount > 32) {
    throw new UserError(
      `Invalid model size ${stackCount}x${channelCount}: the stack count must be at most 32, and the channel count ` +
        `a multiple of 4 from ${minChannelCount} to 2048. Change --model.`,
    );
  }
  return { stackCount, channelCount, blocksPerUnit: blocksPerUnit || 1 };
}

function parseVitConfig([layerCount, hiddenSize, headCount]: number[]): VitConfig {
  return { layerCount, hiddenSize, headCount };
}

const MODEL_FAMILIES: readonly ModelFamily[] = [
  { pattern: /^mobilenetv2$/, stride: 32, build: buildMobileNetPose },
  {
    pattern: /^hourglass-([1-9]\d*)x(\d+)(?:-b([1-9]))?$/,
    stride: 64,
    build: (image, jointCount, parameters) =>
      buildStackedHourglass(image, jointCount, parseHourglassConfig(parameters, 4)),
  },
  {
    pattern: /^pyranet-([1-9]\d*)x(\d+)$/,
    stride: 64,
    build: (image, jointCount, parameters) => buildPyraNet(image, jointCount, parseHourglassConfig(parameters, 20)),
  },
  {
    pattern: /^hrnet-w(32|48)$/,
    stride: 32,
    build: (image, jointCount, [width]) => buildHrnet(image, jointCount, width),
  },
  {
    pattern: /^resnet(18|34|50|101|152)$/,
    stride: 32,
    build: (image, jointCount, [depth]) => buildSimpleBaseline(image, jointCount, depth as ResnetDepth),
  },
  {
    pattern: /^vitpose-([1-9]\d?)x([1-9]\d{0,3})-h([1-9]\d?)$/,
    stride: VIT_PATCH_SIZE,
    build: (image, jointCount, parameters) => buildVitPose(image, jointCount, parseVitConfig(parameters)),
  },
  {
    pattern: /^vitpose-([1-9]\d?)x([1-9]\d{0,3})-h([1-9]\d?)-simple$/,
    stride: VIT_PATCH_SIZE,
    build: (image, jointCount, parameters) => buildSimpleVitPose(image, jointCount, parseVitConfig(parameters)),
  },
];

/** Lists typical model names, for help text and suggestions. The families also accept other sizes. */
export function listPoseModelNames(): string[] {
  return [
    "mobilenetv2",
    "hourglass-2x64",
    "hourglass-4x128",
    "hourglass-8x256",
    "pyranet-4x128",
    "hrnet-w32",
    "hrnet-w48",
    "resnet18",
    "resnet50",
    "resnet101",
    "vitpose-base",
    "vitpose-base-simple",
  ];
}

/** Builds the graph of the pose model `name`. [B, 3, H, W] → heatmaps [B, jointCount, H/4, W/4]. */
export function buildPoseModel(name: string, jointCount: number, { width, height }: Size): Graph {
  const expandedName = name.replace(
    /(?<=^vitpose-)(small|base|large|huge)/,
    (size) => VIT_SIZES[size as keyof typeof VIT_SIZES],
  );
  for (const { pattern, stride, build } of MODEL_FAMILIES) {
    const parameters = pattern.exec(expandedName)?.slice(1).map(Number);
    if (!parameters) continue;
    if (width % stride !== 0 || height % stride !== 0) {
      throw new UserError(
        `${name} requires an input height and width that are multiples of ${stride}, not ${height}x${width}. ` +
          "Change --size.",
      );
    }
    return build(input(3, height, width), jointCount, parameters);
  }
  throw new UserError(`There is no pose model "${name}". ${formatSuggestion(name, listPoseModelNames())}`);
}
