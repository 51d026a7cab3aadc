// Commander's argument parsers. Each receives an option's text, and its previous value if the option is repeated.
import { InvalidArgumentError } from "commander";
import { parse as parseYaml } from "yaml";
import { expandDottedKey, mergeConfig, type RawConfig } from "../tasks/recipe-resolution.js";

export function parseNumber(text: string): number {
  if (text.trim() === "" || !Number.isFinite(Number(text))) throw new InvalidArgumentError("It must be a number.");
  return Number(text);
}

export function parseNumberList(text: string): number[] {
  return text.split(",").map(parseNumber);
}

export function rejectRepeat(value: string, previous?: string): string {
  if (previous !== undefined) throw new InvalidArgumentError("This option can be passed only once.");
  return value;
}

export function appendValue(value: string, previous: string[] = []): string[] {
  return [...previous, value];
}

/** Splits a comma-separated list. Text without a comma is returned as it is, as a preset name or a path. */
export function parseNameList(text: string): string | string[] {
  return text.includes(",") ? text.split(",").map((name) => name.trim()) : text;
}

/** Parses "key=value". `toYaml` converts the value's text to YAML, and `example` is shown if the syntax is invalid. */
function parseAssignment(text: string, example: string, toYaml = (value: string) => value): [string, unknown] {
  const [, key, value] = /^([\w.]+)=(.+)$/.exec(text) ?? [];
  if (!key) throw new InvalidArgumentError(`It must have the form key=value, such as ${example}.`);
  try {
    return [key, parseYaml(toYaml(value))];
  } catch {
    throw new InvalidArgumentError("Its value must be a number, a string or a list such as [0.6, 0.9].");
  }
}

/** Parses "loss.alpha=0.9" to { loss: { alpha: 0.9 } }, and merges it into the previous overrides. */
export function parseOverride(text: string, previous: RawConfig = {}): RawConfig {
  return mergeConfig(previous, expandDottedKey(...parseAssignment(text, "loss.alpha=0.9")));
}

/** Parses "athlete=person,notes=ignore", and merges it into the previous roles. */
export function parseColumnRoles(text: string, previous: Record<string, string> = {}): Record<string, string> {
  const entries = text.split(",").map((assignment) => assignment.split("=").map((part) => part.trim()));
  if (entries.every((parts) => parts.length === 2)) return { ...previous, ...Object.fromEntries(entries) };
  throw new InvalidArgumentError("It must have the form name=role, such as athlete=person,notes=ignore.");
}

/** Parses "alpha=0,0.5" to { alpha: [0, 0.5] }, and appends the values to those of the previous sweeps. */
export function parseSweep(text: string, previous: Record<string, unknown[]> = {}): Record<string, unknown[]> {
  const [key, values] = parseAssignment(text, "alpha=0,0.5,0.95", (list) => `[${list}]`);
  return { ...previous, [key]: [...(previous[key] ?? []), ...(values as unknown[])] };
}
