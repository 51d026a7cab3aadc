import { listTaskSpecs } from "../tasks/registry.js";
import type { TaskSpec } from "../tasks/spec.js";

/** The sections that follow the options in a command's `--help`. */
export interface HelpFooter {
  readonly lists?: readonly (keyof typeof LIST_FORMATTERS)[];
  /** Example command lines, without the leading "lissom". */
  readonly examples: readonly string[];
}

const LINE_WIDTH = 80;

/** Formats `names` as a comma-separated list after `label`, wrapped with a hanging indent. */
function formatWrappedList(label: string, names: readonly string[]): string {
  const lines = [label];
  for (const [index, name] of names.entries()) {
    const word = index < names.length - 1 ? `${name},` : name;
    if (`${lines.at(-1)} ${word}`.length > LINE_WIDTH) lines.push(" ".repeat(label.length));
    lines[lines.length - 1] += ` ${word}`;
  }
  return lines.join("\n");
}

function formatListByTask(heading: string, getNames: (spec: TaskSpec) => readonly string[]): string {
  const specs = listTaskSpecs();
  const labelWidth = Math.max(...specs.map(({ name }) => name.length)) + 1;
  const rows = specs.map((spec) => formatWrappedList(`  ${spec.name.padEnd(labelWidth)}`, getNames(spec)));
  return [heading, ...rows].join("\n");
}

const LIST_FORMATTERS = {
  tasks: () =>
    formatWrappedList(
      "Tasks:",
      listTaskSpecs().map(({ name }) => name),
    ),
  models: () => formatListByTask("Models (--model), for example:", (spec) => spec.modelNames),
  recipes: () => formatListByTask("Recipes (--recipe):", (spec) => Object.keys(spec.recipeSpec.presets)),
  tables: () => formatListByTask("Published tables (--recipe):", (spec) => Object.keys(spec.publishedTables)),
};

export function formatHelpFooter({ lists = [], examples }: HelpFooter): string {
  const exampleLines = ["Examples:", ...examples.map((example) => `  lissom ${example}`)];
  return `\n${[...lists.map((list) => LIST_FORMATTERS[list]()), exampleLines.join("\n")].join("\n\n")}`;
}
