import { basename } from "node:path";
import { IMAGENET_NORMALIZATION, type ImageInput, type PoseCard } from "../../../core/card.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import type { Size } from "../../../core/geometry.js";
import type { StateDict } from "../../../formats/state-dict.js";
import type { NamedArrays } from "../../../graph/weights.js";
import { SKELETONS, type Skeleton, toCardSkeleton } from "../../../runtime/pose/skeleton.js";
import { resolveSkeleton } from "../datasets/skeletons.js";
import {
  assertOptionsDetermined,
  findBuiltInSkeletonName,
  findSkeletonForData,
  type ImportDataOptions,
} from "./required-options.js";

/** The codebase that trained a checkpoint. */
type CheckpointOrigin = "fpd" | "pytorch-pose" | "mmpose";

/** The properties that a checkpoint does not record. */
export interface PoseImportOptions extends ImportDataOptions {
  readonly model?: string;
  readonly skeleton?: string | string[];
  readonly size?: Size;
  readonly channels?: ImageInput["channels"];
  /** The codebase that trained the weights, which determines the input normalization. */
  readonly origin?: CheckpointOrigin;
  readonly udp?: boolean;
}

const PYTORCH_POSE_NORMALIZATION = { channels: "rgb", mean: [0.4404, 0.444, 0.4327], std: [1, 1, 1] } as const;
const MMPOSE_PREFIX = /^(backbone|head|keypoint_head)\./;

function inferOrigin({ weights, otherKeys }: StateDict): CheckpointOrigin {
  if (Object.keys(weights).some((key) => MMPOSE_PREFIX.test(key))) return "mmpose";
  return otherKeys.includes("arch") || otherKeys.includes("best_acc") ? "pytorch-pose" : "fpd";
}

/** Drops MMPose's preprocessor buffers, and removes its module prefixes from the other keys. */
function normalizeWeightKeys(weights: NamedArrays): NamedArrays {
  const entries = Object.entries(weights).filter(([key]) => !key.startsWith("data_preprocessor."));
  return Object.fromEntries(entries.map(([key, array]) => [key.replace(MMPOSE_PREFIX, ""), array]));
}

function inferArchitecture(weights: NamedArrays): string | undefined {
  const countKeys = (pattern: RegExp): number => Object.keys(weights).filter((key) => pattern.test(key)).length;
  const headWeight = weights["score.0.weight"] ?? weights["final_layer.weight"];
  if (!headWeight) return undefined;
  const channelCount = headWeight.shape[1];
  // A ResNet's depth counts the convolutions of its blocks, its stem and its classifier.
  if (countKeys(/^deconv_layers\./)) return `resnet${countKeys(/^layer\d\.\d+\.conv\d\.weight$/) + 2}`;
  if (countKeys(/^stage4\./)) return `hrnet-w${channelCount}`;
  if (!countKeys(/^hg\./)) return undefined;
  const stackCount = countKeys(/^score\.\d+\.weight$/);
  const blocksPerUnit = countKeys(/^res\.0\.\d+\.conv1\.weight$/);
  const family = countKeys(/\.pyramid\./) ? "pyranet" : "hourglass";
  return `${family}-${stackCount}x${channelCount}${blocksPerUnit > 1 ? `-b${blocksPerUnit}` : ""}`;
}

/** Resolves the `skeleton` option for the model at `path`. The default is the built-in skeleton of `jointCount` joints. */
export async function resolveModelSkeleton(
  jointCount: number,
  option: PoseImportOptions["skeleton"],
  path: string,
): Promise<Skeleton> {
  const skeleton =
    (await resolveSkeleton(option)) ?? Object.values(SKELETONS).find(({ joints }) => joints.length === jointCount);
  if (skeleton?.joints.length === jointCount) return toCardSkeleton(skeleton);
  const mismatch = skeleton ? `the skeleton has ${skeleton.joints.length}` : "no built-in skeleton has that many";
  throw new UserError(`${path}: the model has ${jointCount} joints, but ${mismatch}. Name them with --skeleton.`);
}

/**
 * Returns the options that the file name of a checkpoint from MMPose or HRNet's authors specifies, or undefined for any
 * other name. Those names include the input size. MMPose's also include the dataset, and the others are all COCO or
 * MPII models.
 */
function parsePublishedName(path: string): PoseImportOptions | undefined {
  const fileName = basename(path);
  const [, height, width] = /[-_](\d{3})x(\d{2,3})(?!\d)/.exec(fileName)?.map(Number) ?? [];
  const [skeleton] = /(?<=[-_])(coco|mpii)(?=[-_](udp|dark|\d))/.exec(fileName) ?? [];
  if (!height || !(skeleton || /^pose_(hrnet_w|resnet_)\d+_\d+x\d+\.pth/.test(fileName))) return undefined;
  return { size: { height, width }, skeleton, udp: /(^|[-_])udp[-_.]/.test(fileName) || undefined };
}

/** The HRNet and FPD repositories' COCO and MPII configs keep OpenCV's BGR order, except those of HRNet itself. */
function getPublishedChannels(
  origin: CheckpointOrigin,
  architecture: string,
  jointCount: number,
): ImageInput["channels"] {
  const isCocoOrMpii = [SKELETONS.coco, SKELETONS.mpii].some(({ joints }) => joints.length === jointCount);
  return origin === "fpd" && isCocoOrMpii && /^(hourglass|resnet)/.test(architecture) ? "bgr" : "rgb";
}

/** Infers the card of a checkpoint from the FPD code, pytorch-pose or MMPose, and converts its weight keys to lissom's. */
export async function describePoseCheckpoint(
  checkpoint: StateDict,
  options: PoseImportOptions,
  path: string,
): Promise<{ card: PoseCard; weights: NamedArrays }> {
  const weights = normalizeWeightKeys(checkpoint.weights);
  const inferredArchitecture = inferArchitecture(weights);
  if (!inferredArchitecture) {
    const keys = formatTruncatedList(Object.keys(weights), 3);
    throw new UserError(`${path}: expected an hourglass, HRNet or ResNet with a pose head, but its keys are ${keys}.`);
  }
  const architecture = options.model ?? inferredArchitecture;
  const [jointCount] = (weights["score.0.weight"] ?? weights["final_layer.weight"]).shape;
  const published = parsePublishedName(path);
  const origin = options.origin ?? inferOrigin(checkpoint);
  const skeletonOption = options.skeleton ?? (published && (published.skeleton ?? findBuiltInSkeletonName(jointCount)));
  // The FPD code's channel order is a setting. With `data`, the caller also scores the other order.
  const hasKnownChannels = origin !== "fpd" || published || options.data;
  const resolved = {
    size: options.size ?? published?.size,
    channels:
      options.channels ?? (hasKnownChannels ? getPublishedChannels(origin, architecture, jointCount) : undefined),
    skeleton: skeletonOption
      ? await resolveModelSkeleton(jointCount, skeletonOption, path)
      : await findSkeletonForData(jointCount, options),
  };
  assertOptionsDetermined(resolved, jointCount, path);

  const { size, channels } = resolved;
  const skeleton = toCardSkeleton(resolved.skeleton);
  const udp = options.udp ?? published?.udp;
  const normalization = origin === "pytorch-pose" ? PYTORCH_POSE_NORMALIZATION : IMAGENET_NORMALIZATION;
  return {
    card: { task: "pose", architecture, input: { ...size, ...normalization, channels }, skeleton, udp },
    weights,
  };
}

/**
 * Describes an HRNet or ResNet checkpoint under its published name. Returns undefined for any other file, whose input
 * size is unknown, and for an hourglass, whose channel order is unknown.
 */
export async function describePublishedPoseCheckpoint(
  checkpoint: StateDict,
  path: string,
  legacyConventions = false,
): Promise<{ card: PoseCard; weights: NamedArrays } | undefined> {
  const isHrnetOrResnet = /^(hrnet|resnet)/.test(inferArchitecture(normalizeWeightKeys(checkpoint.weights)) ?? "");
  if (!isHrnetOrResnet || !parsePublishedName(path)) return undefined;
  return describePoseCheckpoint(checkpoint, legacyConventions ? { channels: "rgb" } : {}, path);
}
