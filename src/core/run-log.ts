import * as z from "zod";

/** A number read from JSON, which writes non-finite values as null. Those parse as NaN. */
export const jsonNumberSchema = z.number().catch(Number.NaN);
const namedNumbersSchema = z.record(z.string(), jsonNumberSchema);
const time = z.iso.datetime();

const logEntrySchema = z.discriminatedUnion("type", [
  z.object({ type: z.literal("note"), time, text: z.string() }),
  z.object({
    type: z.literal("step"),
    time,
    step: z.int(),
    lr: jsonNumberSchema,
    loss: jsonNumberSchema,
    terms: namedNumbersSchema,
  }),
  z.object({ type: z.literal("validation"), time, step: z.int(), metrics: namedNumbersSchema }),
  z.object({
    type: z.literal("result"),
    time,
    selectedStep: z.int(),
    split: z.string(),
    samples: z.int(),
    metrics: namedNumbersSchema,
    breakdown: namedNumbersSchema,
    joints: z.array(z.string()).optional(),
    unusable: z.string().optional(),
    leaks: z.array(z.string()).optional(),
  }),
]);

/** The fields of a line of a run's log.jsonl that training curves and reports use. */
export type LogEntry = z.infer<typeof logEntrySchema>;

/** Parses log.jsonl. Invalid lines are skipped, such as a partial last line of a running or killed run. */
export function parseLog(text: string): LogEntry[] {
  return text.split("\n").flatMap((line) => {
    try {
      return logEntrySchema.parse(JSON.parse(line));
    } catch {
      return [];
    }
  });
}

export function filterLogEntries<Type extends LogEntry["type"]>(
  log: readonly LogEntry[],
  type: Type,
): Extract<LogEntry, { type: Type }>[] {
  return log.filter((entry): entry is Extract<LogEntry, { type: Type }> => entry.type === type);
}
