import * as z from "zod";
import { IMAGENET_NORMALIZATION, type PoseCard } from "../../../core/card.js";
import { UserError } from "../../../core/errors.js";
import { range } from "../../../core/math.js";
import { validateWithSchema } from "../../../core/validate.js";
import type { NamedArrays } from "../../../graph/weights.js";
import { VIT_NORM_EPSILON, VIT_PATCH_SIZE, VIT_SIZES } from "../../../models/vit.js";
import { findJointIndices, SKELETONS } from "../../../runtime/pose/skeleton.js";
import { type PoseImportOptions, resolveModelSkeleton } from "./checkpoint.js";

const positiveInteger = z.int().positive();

/** Accepts [height, width], or one value for both. */
function createPairSchema<T>(element: z.ZodType<T>) {
  return z.union([element.transform((value) => [value, value]), z.tuple([element, element])]);
}

/** Accepts only `value`, or no value. */
function createFixedValueSchema<T extends string | number | boolean>(value: T) {
  return z.literal(value, `only ${value} is supported`).optional();
}

/** A config.json omits every key that has the transformers library's default value. */
const configSchema = z.object({
  use_simple_decoder: z.boolean().default(true),
  scale_factor: createFixedValueSchema(4),
  id2label: z.record(z.string(), z.string()).default({}),
  backbone_config: z.object({
    image_size: createPairSchema(positiveInteger).default([256, 192]),
    hidden_size: positiveInteger.default(768),
    num_hidden_layers: positiveInteger.default(12),
    num_attention_heads: positiveInteger.default(12),
    out_indices: z.array(z.int()).optional(),
    patch_size: createPairSchema(createFixedValueSchema(VIT_PATCH_SIZE)).optional(),
    layer_norm_eps: createFixedValueSchema(VIT_NORM_EPSILON),
    hidden_act: createFixedValueSchema("gelu"),
    num_experts: createFixedValueSchema(1),
  }),
});

export function isVitPose(weights: NamedArrays): boolean {
  return "backbone.embeddings.position_embeddings" in weights && "head.conv.weight" in weights;
}

/**
 * Converts a config's `id2label` to a `skeleton` option: the name of the built-in skeleton whose joints match the
 * labels in order, or else the labels. Returns undefined if any label is missing or is a placeholder.
 */
function parseSkeletonOption(id2label: Record<string, string>, jointCount: number): string | string[] | undefined {
  const labels = range(jointCount).map((jointIndex) => id2label[jointIndex]);
  if (labels.some((label) => !label || /^LABEL_\d+$/.test(label))) return undefined;
  const matchesLabels = (jointNames: readonly string[]): boolean =>
    String(findJointIndices(jointNames, labels)) === String(range(jointCount));
  return Object.entries(SKELETONS).find(([, { joints }]) => matchesLabels(joints))?.[0] ?? labels;
}

/** Infers the card of ViTPose `weights` in the transformers library's format. `rawConfig` is their parsed config.json. */
export async function describeVitPose(
  weights: NamedArrays,
  rawConfig: unknown,
  modelName: string,
  options: PoseImportOptions,
): Promise<PoseCard> {
  const configName = `${modelName}'s config.json`;
  const config = validateWithSchema(configSchema, rawConfig, configName);
  const backbone = config.backbone_config;
  const layerCount = backbone.num_hidden_layers;
  if (![layerCount, -1].includes(backbone.out_indices?.at(-1) ?? layerCount)) {
    throw new UserError(`${configName}: "out_indices" must end with the last layer, ${layerCount}.`);
  }
  const dimensions = `${layerCount}x${backbone.hidden_size}-h${backbone.num_attention_heads}`;
  const [sizeName = dimensions] = Object.entries(VIT_SIZES).find(([, value]) => value === dimensions) ?? [];
  const [jointCount] = weights["head.conv.weight"].shape;
  const [height, width] = backbone.image_size;
  const skeletonOption = options.skeleton ?? parseSkeletonOption(config.id2label, jointCount);
  return {
    task: "pose",
    architecture: options.model ?? `vitpose-${sizeName}${config.use_simple_decoder ? "-simple" : ""}`,
    input: { height, width, ...options.size, ...IMAGENET_NORMALIZATION, channels: options.channels ?? "rgb" },
    skeleton: await resolveModelSkeleton(jointCount, skeletonOption, modelName),
    udp: true,
  };
}
