import { expect, test } from "vitest";
import { toRecipeOptions } from "../../src/cli/options.js";
import { program } from "../../src/cli/program.js";
import { listTaskSpecs } from "../../src/tasks/registry.js";

function renderHelp(command) {
  let text = "";
  command.configureOutput({ writeOut: (chunk) => (text += chunk) }).outputHelp();
  return text;
}

const getCommand = (name) => program.commands.find((command) => command.name() === name);

test.each(program.commands.map((command) => command.name()))("%s --help has examples that use its flags", (name) => {
  const command = getCommand(name);
  const examples = renderHelp(command).split("\nExamples:\n")[1].trim().split(/\n +/);
  for (const example of examples) expect(example.split(" ").slice(0, 2)).toEqual(["lissom", name]);
  // `run` passes its flags on to the script.
  const flags = name === "run" ? [] : (examples.join(" ").match(/--[\w-]+/g) ?? []);
  expect(command.options.map(({ long }) => long)).toEqual(expect.arrayContaining(flags));
});

test("distill --help groups its options, and lists each task with its models and recipes", () => {
  const help = renderHelp(getCommand("distill"));
  expect(help).toMatch(/\nDistillation:\n +--teacher .*\nData:\n +--data .*\nHardware:\n +--device /s);
  const names = listTaskSpecs().flatMap((spec) => [
    spec.name,
    ...spec.modelNames,
    ...Object.keys(spec.recipeSpec.presets),
  ]);
  expect(help.slice(help.indexOf("\nTasks:")).split(/[\s,]+/)).toEqual(expect.arrayContaining(names));
});

test.each([
  ["gait", "size", "pose and action"],
  ["gait", "alpha", "pose and action"],
  ["pose", "partition", "gait and action"],
  ["action", "detector", "pose"],
])("toRecipeOptions rejects %s with --%s", (task, flag, supportedTasks) => {
  expect(() => toRecipeOptions(task, { [flag]: 1 })).toThrow(`--${flag} is for ${supportedTasks}, not ${task}.`);
});

test("toRecipeOptions nests --lr and --alpha, and lets --set override them", () => {
  const flags = { out: "run", lr: 0.1, alpha: 0, set: { optimizer: { lr: 0.2 } } };
  expect(toRecipeOptions("pose", flags)).toEqual({ out: "run", optimizer: { lr: 0.2 }, loss: { alpha: 0 } });
});
