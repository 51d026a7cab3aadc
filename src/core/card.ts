import * as z from "zod";
import type { NdArray } from "./ndarray.js";

const indexSchema = z.int().nonnegative();
const perChannelSchema = z.array(z.number()).min(1).readonly();

/** A model's image preprocessing: (value / 255 − mean) / std, with the channels in the order of `channels`. */
const imageInputSchema = z.object({
  width: z.int().positive(),
  height: z.int().positive(),
  channels: z.enum(["rgb", "bgr"]),
  mean: perChannelSchema,
  std: perChannelSchema,
});

const commonFields = {
  /** The architecture's name, such as "hourglass-4x128". */
  architecture: z.string(),
  /** The model's metrics in percent, on the split that `eval` would use. */
  metrics: z.record(z.string(), z.number()).optional(),
  /** The source and licence of weights that lissom did not train. */
  pretrained: z.object({ source: z.string(), licence: z.string().optional() }).optional(),
  /** The identities of the training samples: digests, and concatenated perceptual hashes in base64. Exports omit it. */
  trainedOn: z
    .object({
      sources: z.array(z.string()),
      digests: z.array(z.string()),
      sampleHashes: z.string(),
      imageHashes: z.string(),
    })
    .optional(),
};

const skeletonSchema = z.object({
  joints: z.array(z.string()).min(1).readonly(),
  mirror: z.array(indexSchema).readonly().nullable(),
  limbs: z.array(z.tuple([indexSchema, indexSchema]).readonly()).readonly(),
});

const poseCardSchema = z.object({
  task: z.literal("pose"),
  ...commonFields,
  input: imageInputSchema,
  skeleton: skeletonSchema,
  /**
   * How the output encodes keypoints; see `KeypointCodec`. Without it, the output is heatmaps whose targets were
   * rounded to a heatmap pixel, or UDP heatmaps if `udp` is set.
   */
  codec: z.enum(["subpixel", "keypoints"]).optional(),
  /** For a model from `extend`: the number of leading joints that are those of its base model. */
  baseJointCount: z.int().positive().optional(),
  /** The heatmap peak value that corresponds to confidence 1. The default is 1. */
  peak: z.number().positive().optional(),
  /** The standard deviation of the target Gaussians in heatmap pixels, if it is not the default for the input size. */
  sigma: z.number().positive().optional(),
  /** Unbiased data processing (Huang et al.): the heatmaps' corner pixels align with the input's corner pixels. */
  udp: z.boolean().optional(),
  /**
   * The holdout split. `samples` has digests of a few samples, which identify the dataset. An image was excluded from
   * training if `images` has the digest of a suffix of its path or, in split version 1, if the digest of its name is at
   * most `upTo`.
   */
  heldOut: z
    .object({ samples: z.array(z.string()), upTo: z.string(), images: z.array(z.string()).optional() })
    .optional(),
});

const namesSchema = z.array(z.string()).readonly();

const gaitCardSchema = z.object({
  task: z.literal("gait"),
  ...commonFields,
  /** Aligned frames, scaled as value / 255. `frames` is the training clip length; inference accepts any length. */
  input: z.object({
    width: z.int().positive(),
    height: z.int().positive(),
    frames: z.int().positive(),
    modality: z.enum(["silhouette", "skeleton+silhouette"]),
  }),
  classes: indexSchema,
  /**
   * Subject IDs: one for each class (`train`), those of the validation split, and any others that the initial weights
   * were trained on (`earlier`). An imported model has none.
   */
  people: z.object({ train: namesSchema, validation: namesSchema, earlier: namesSchema.optional() }).optional(),
  /** The open-set rejection distance, with its error rates in percent on the validation split. */
  threshold: z.object({ distance: z.number(), falseAccepts: z.number(), falseRejects: z.number() }).optional(),
});

/** The roles that the `columns` option can give to a column of an action table. */
export const COLUMN_ROLES = ["video", "label", "start", "end", "person", "split", "ignore"] as const;
export type ColumnRole = (typeof COLUMN_ROLES)[number];

/** Video is decoded at `frameRate` and scaled to `shortSide`. A clip is `frames` center crops, `stride` apart. */
const pixelClipInputSchema = imageInputSchema.extend({
  /** Optical flow has two channels, x and y, in which values 0 to 255 encode −20 to 20 pixels per frame. */
  stream: z.enum(["rgb", "flow"]),
  frameRate: z.number().positive(),
  shortSide: z.int().positive(),
  frames: z.int().positive(),
  stride: z.int().positive(),
  /** "spread" samples frames uniformly over the whole video; `stride` is then that of a typical video. */
  sampling: z.enum(["consecutive", "spread"]),
});

/** A frame is one row of bytes: `width` is the joint count, and the channels are the features of `encodePoseClip`. */
const keypointInputSchema = pixelClipInputSchema.extend({
  stream: z.literal("keypoints"),
  /** The pose model crops the person from frames of the original size. */
  shortSide: z.undefined().optional(),
  skeleton: skeletonSchema,
  /** The model that extracted the training keypoints. `source` is a path or a Hub name; an export has a file name. */
  poseModel: z.object({ source: z.string(), fingerprint: z.string() }),
});

const actionCardSchema = z.object({
  task: z.literal("action"),
  ...commonFields,
  input: z.discriminatedUnion("stream", [pixelClipInputSchema, keypointInputSchema]),
  classes: namesSchema.refine(({ length }) => length > 0),
  /** A window whose top probability is below `score` is unknown, as `falseRejects` percent of validation clips were. */
  threshold: z.object({ score: z.number(), falseRejects: z.number() }).optional(),
  /** Digests of a few evaluated `samples`, and of their `groups` if the dataset defines no evaluation split. */
  heldOut: z.object({ groups: namesSchema, samples: namesSchema }).optional(),
  /** The dataset options of the training run, which `eval` reuses. */
  reading: z
    .object({
      split: z.literal([1, 2, 3]).optional(),
      background: z.string().nullable().optional(),
      columns: z.record(z.string(), z.enum(COLUMN_ROLES)).optional(),
      framePatterns: z.partialRecord(z.enum(["rgb", "x", "y"]), z.string()).optional(),
    })
    .optional(),
});

/** The metadata that is needed to use a model's weights. It is stored in the model file. */
export const modelCardSchema = z.discriminatedUnion("task", [poseCardSchema, gaitCardSchema, actionCardSchema]);

export type ModelCard = z.infer<typeof modelCardSchema>;
export type PoseCard = z.infer<typeof poseCardSchema>;
export type GaitCard = z.infer<typeof gaitCardSchema>;
export type ActionCard = z.infer<typeof actionCardSchema>;
export type ClipInput = ActionCard["input"];
export type KeypointInput = z.infer<typeof keypointInputSchema>;
export type PixelClipInput = z.infer<typeof pixelClipInputSchema>;
export type ImageInput = z.infer<typeof imageInputSchema>;
export type Normalization = Pick<ImageInput, "channels" | "mean" | "std">;
export type TaskName = ModelCard["task"];

const PREDICTION_OUTPUTS = { pose: "heatmaps", gait: "embeddings", action: "logits" } as const;

/** Returns the name of the model output from which predictions are decoded. */
export function getPredictionOutput(card: ModelCard): string {
  return card.task === "pose" && card.codec === "keypoints" ? "keypoints" : PREDICTION_OUTPUTS[card.task];
}

export const IMAGENET_NORMALIZATION = {
  channels: "rgb",
  mean: [0.485, 0.456, 0.406],
  std: [0.229, 0.224, 0.225],
} as const;

/** A model loaded for inference, on libtorch or on ONNX Runtime. */
export interface Predictor<Card extends ModelCard = ModelCard> {
  readonly card: Card;
  /** Maps uint8 [B, H, W, C], or [B, T, H, W, C] for clips, to the output that `getPredictionOutput` names. */
  run(pixels: NdArray): Promise<NdArray<Float32Array>>;
  dispose(): void | Promise<void>;
}
