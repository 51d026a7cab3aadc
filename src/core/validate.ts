import * as z from "zod";
import { toDotPath } from "zod/v4/core";
import { formatSuggestion, UserError } from "./errors.js";

/** Lists the keys that `schema` accepts in the object at `path`. */
export function listSchemaKeys(schema: z.core.$ZodType, path: readonly PropertyKey[]): string[] {
  if (schema instanceof z.ZodObject) {
    if (path.length === 0) return Object.keys(schema.shape);
    return listSchemaKeys(schema.shape[path[0] as string], path.slice(1));
  }
  if (schema instanceof z.ZodArray) return listSchemaKeys(schema.element, path.slice(1));
  if (schema instanceof z.ZodPipe) return [...listSchemaKeys(schema.in, path), ...listSchemaKeys(schema.out, path)];
  const innerSchema = (schema?._zod.def as { innerType?: z.core.$ZodType } | undefined)?.innerType;
  return innerSchema ? listSchemaKeys(innerSchema, path) : [];
}

function formatIssue(schema: z.ZodType, issue: z.core.$ZodIssue): string {
  const keyPath = toDotPath(issue.path);
  if (issue.code === "unrecognized_keys") {
    const [key] = issue.keys;
    const suggestion = formatSuggestion(key, listSchemaKeys(schema, issue.path));
    return `unknown key "${keyPath ? `${keyPath}.${key}` : key}". ${suggestion}`;
  }
  const message = issue.message.replace(/^Invalid (input|option): /, "").replace(/^\w/, (c) => c.toLowerCase());
  return keyPath ? `"${keyPath}": ${message}.` : `${message}.`;
}

/** Parses `value` with `schema`, or throws a `UserError` that names `sourceName` and the first issue. */
export function validateWithSchema<Schema extends z.ZodType>(
  schema: Schema,
  value: unknown,
  sourceName: string,
): z.output<Schema> {
  const result = schema.safeParse(value);
  if (result.success) return result.data;
  const { issues } = result.error;
  // A misspelled key also causes a "missing key" issue, so the unknown key is reported first.
  const issue = issues.find(({ code }) => code === "unrecognized_keys") ?? issues[0];
  throw new UserError(`${sourceName}: ${formatIssue(schema, issue)}`);
}
