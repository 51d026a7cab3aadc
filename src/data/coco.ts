import * as z from "zod";
import { boxFromCorner } from "../core/geometry.js";

// Schemas of the fields that COCO annotation files and COCO result files share.

/** An image, category or keypoint id. Numeric ids are converted to strings, so that 7 and "7" are equal. */
export const cocoIdSchema = z.union([z.number(), z.string()], "expected a number or a name").transform(String);

/** Converts a numeric string to a number, since some exporters quote numbers. Other values are returned unchanged. */
export function parseQuotedNumber(value: unknown): unknown {
  return typeof value === "string" && value.trim() !== "" && Number.isFinite(Number(value)) ? Number(value) : value;
}

export const cocoNumberSchema = z.preprocess(parseQuotedNumber, z.number());

/** The `iscrowd` flag. */
export const cocoCrowdSchema = z.preprocess(parseQuotedNumber, z.literal([0, 1, false, true])).nullish();

/** A `bbox` of [left, top, width, height] in pixels, converted to a `Box`. */
export const cocoBoxSchema = z
  .array(cocoNumberSchema)
  .length(4, "expected [x, y, width, height]")
  .transform(([x, y, width, height]) => boxFromCorner(x, y, width, height));

/** The id of the person category in COCO. Results that have no `category_id` belong to it. */
export const COCO_PERSON_CATEGORY_ID = "1";
