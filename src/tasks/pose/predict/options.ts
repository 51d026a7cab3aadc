// The pose options of `predict`, and the checks that need no model.

import { existsSync } from "node:fs";
import { kebabCase } from "es-toolkit";
import * as z from "zod";
import { UserError } from "../../../core/errors.js";
import type { RepetitionOptions } from "../../../runtime/repetitions/thresholds.js";
import type { ParsedOptions, PredictionRequest } from "../../spec.js";
import { inputBoxSchema } from "./boxes.js";

const scoreSchema = z.number().min(0).max(1);
const degreesSchema = z.number().gt(0).lt(180);

export const flipTestFields = {
  /** Pose: whether to average each prediction with that of the horizontally flipped crop. The default is true. */
  flip: z.boolean().optional(),
};

export const predictFields = {
  ...flipTestFields,
  /** Pose: the output path for overlays: an image or an MP4 file for one input, otherwise a directory. */
  draw: z.string().optional(),
  /** Pose: a YOLOX or Ultralytics ONNX file, by path or `hf:` name. With "none", each input shows one person. */
  detector: z.string().min(1).optional(),
  /** Pose: the person boxes, or a COCO file of them, to use instead of a detector. */
  boxes: z
    .union(
      [z.string(), z.array(inputBoxSchema.strict()).readonly()],
      "expected a file, or a list of { x, y, width, height }",
    )
    .optional(),
  /** Pose: whether to smooth the keypoints in video over time. The default is true. */
  smooth: z.boolean().optional(),
  /** Pose, in video with no detector: the score that starts a track on a static person. The default is 0.55. */
  minDetectionScore: scoreSchema.optional(),
  /** Pose, in video with no detector: the score below which a moving person is lost. The default is 0.25. */
  minTrackingScore: scoreSchema.optional(),
  /** Pose, in video: the score that each keypoint of an angle needs. The default is 0.2. */
  minKeypointScore: scoreSchema.optional(),
  /** Pose: whether to count the repetitions of any cyclic movement in video. */
  repetitions: z.boolean().optional(),
  /** Pose: counts repetitions by this angle and `angleThresholds` instead. */
  angle: z.string().min(1).optional(),
  /** Pose: the low and high thresholds, in degrees, that `angle` crosses in each repetition. */
  angleThresholds: z
    .tuple([degreesSchema, degreesSchema], "expected a low and a high threshold in degrees, such as 100,160")
    .refine(([low, high]) => low < high, "the first threshold must be lower than the second")
    .readonly()
    .optional(),
  /** Pose: the output path for results in COCO's format. An existing file is replaced only with `overwrite`. */
  coco: z.string().min(1).optional(),
  /** Pose: the output path for each frame's keypoints and angles. An existing file is replaced only with `overwrite`. */
  csv: z.string().min(1).optional(),
  overwrite: z.boolean().optional(),
};

export type PosePredictionRequest = PredictionRequest & ParsedOptions<typeof predictFields>;

const SEARCH_OPTION_NAMES = ["minDetectionScore", "minTrackingScore"] as const;
const VIDEO_OPTION_NAMES = ["repetitions", "angle", "minKeypointScore", ...SEARCH_OPTION_NAMES] as const;

/** Returns the flag of the first of `names` that `request` sets. */
function findFlag(request: PosePredictionRequest, names: readonly (keyof PosePredictionRequest)[]): string | undefined {
  const name = names.find((key) => (request[key] ?? false) !== false);
  return name && `--${kebabCase(name)}`;
}

export function validatePredictionRequest(request: PosePredictionRequest): void {
  const { boxes, detector, angle, angleThresholds, coco, csv, overwrite } = request;
  if (boxes && detector) throw new UserError("--boxes and --detector are mutually exclusive. Pass only one of them.");
  if (Boolean(angle) !== Boolean(angleThresholds)) {
    throw new UserError(
      "--angle and --angle-thresholds go together, as in --angle left_knee --angle-thresholds 100,160.",
    );
  }
  const searchFlag = detector !== "none" && findFlag(request, SEARCH_OPTION_NAMES);
  if (searchFlag) throw new UserError(`${searchFlag} applies to tracking without a detector. Add --detector none.`);
  for (const [name, path] of Object.entries({ coco, csv })) {
    if (path && !overwrite && existsSync(path)) {
      throw new UserError(`${path} already exists. Choose another --${name}, or pass --overwrite.`);
    }
  }
}

/** Throws if `request`, whose inputs are all images, sets an option that applies only to video. */
export function assertVideoOptionsUnused(request: PosePredictionRequest): void {
  const flag = findFlag(request, VIDEO_OPTION_NAMES);
  if (flag) throw new UserError(`${flag} applies to video, but every input is an image. Pass a video file.`);
}

export function getAngleThresholds({
  angle,
  angleThresholds,
}: PosePredictionRequest): RepetitionOptions<string> | undefined {
  return angle && angleThresholds ? { angle, low: angleThresholds[0], high: angleThresholds[1] } : undefined;
}
