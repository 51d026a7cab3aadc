// The contents of a report, as plain data. Tasks create it, a run stores it as findings.json, and src/report renders
// it. Every key and `kind` below is part of that file's format.
import * as z from "zod";
import { jsonNumberSchema } from "./run-log.js";

const titleFields = { title: z.string(), caption: z.string().optional() };
const pointSchema = z.object({ x: jsonNumberSchema, y: jsonNumberSchema });

/** An axis without a `name` is drawn without tick labels. */
const chartAxisSchema = z.object({
  name: z.string().optional(),
  range: z.tuple([z.number(), z.number()]).optional(),
  logarithmic: z.boolean().optional(),
});

const chartSchema = z.object({
  kind: z.enum(["lines", "dots"]),
  ...titleFields,
  x: chartAxisSchema,
  y: chartAxisSchema,
  /** A point's `spread` is the half-length of its vertical error bar. With `size`, it is a bubble of that area. */
  series: z.array(
    z.object({
      name: z.string(),
      points: z.array(pointSchema.extend({ spread: jsonNumberSchema.optional(), size: z.number().optional() })),
    }),
  ),
});

const confusionMatrixSchema = z.object({
  kind: z.literal("matrix"),
  ...titleFields,
  /** The column labels. Row i has the label of column i. */
  columns: z.array(z.string()),
  counts: z.array(z.array(z.int())),
});

const gridImageSchema = z.object({
  jpeg: z.base64(),
  width: z.int(),
  height: z.int(),
  caption: z.string().optional(),
  /** A fraction from 0 to 1, drawn as a bar. */
  share: jsonNumberSchema.optional(),
  /** Each joint's predicted (`found`) and ground-truth (`label`) position in image pixels, and the limbs to draw. */
  pose: z
    .object({
      joints: z.array(z.object({ found: pointSchema, label: pointSchema.nullable() })),
      limbs: z.array(z.tuple([z.int(), z.int()]).readonly()).readonly(),
    })
    .optional(),
});

const imageGridSchema = z.object({
  kind: z.literal("album"),
  ...titleFields,
  rows: z.array(z.object({ name: z.string().optional(), pictures: z.array(gridImageSchema) })),
});

const reportFigureSchema = z.discriminatedUnion("kind", [chartSchema, confusionMatrixSchema, imageGridSchema]);

const modelSummarySchema = z.object({
  name: z.string(),
  architecture: z.string(),
  parameters: z.number(),
  gmacs: z.number(),
  latencyMs: z.number(),
  score: jsonNumberSchema.optional(),
});

/** The measurements that are taken at the end of a run. */
export const reportDataSchema = z.object({
  /** One summary for the run's model, then one for each teacher. */
  standings: z.array(modelSummarySchema),
  /** The name of the metric in each summary's `score`, such as "pck". */
  metric: z.string(),
  /** The evaluated subset, such as "all 1000 test people". */
  basis: z.string(),
  device: z.string(),
  /** The report's figures. */
  exhibits: z.array(reportFigureSchema),
});

export type ChartAxis = z.infer<typeof chartAxisSchema>;
export type Chart = z.infer<typeof chartSchema>;
export type ConfusionMatrix = z.infer<typeof confusionMatrixSchema>;
export type GridImage = z.infer<typeof gridImageSchema>;
export type ImageGrid = z.infer<typeof imageGridSchema>;
export type ReportFigure = z.infer<typeof reportFigureSchema>;
export type ReportData = z.infer<typeof reportDataSchema>;
