// The options that several commands share, and their conversion to the library's options.

import type { Command } from "commander";
import { kebabCase } from "es-toolkit";
import { UserError } from "../core/errors.js";
import { listSchemaKeys } from "../core/validate.js";
import { expandDottedKey, mergeConfig, type RawConfig } from "../tasks/recipe-resolution.js";
import { listTaskSpecs } from "../tasks/registry.js";
import { DEFAULT_BANK_VIEW_COUNT } from "../train/recipe.js";
import { appendValue, parseColumnRoles, parseNameList, parseNumber, parseOverride } from "./parsers.js";

/** The `--help` headings that several functions add options to. */
export const OPTION_GROUPS = {
  data: "Data:",
  model: "Model:",
  training: "Training:",
  inference: "Inference:",
  hardware: "Hardware:",
  output: "Output:",
} as const;

export const DEVICE_OPTION = ["--device <name>", "auto, cpu, cuda, cuda:N or mps (default: auto)"] as const;

export const PROCESSES_OPTION = [
  "--processes <n>",
  "number of data-parallel processes on this machine, such as one per GPU (default: 1)",
  parseNumber,
] as const;

export const SEGMENTER_OPTION = [
  "--segmenter <file|hf:name>",
  "gait: PP-HumanSeg ONNX model that segments video (default: background subtraction, for a static camera)",
] as const;

export const SKELETON_OPTION = [
  "--skeleton <name|file|a,b,…>",
  "pose: names and flip indices for the dataset's joints",
  parseNameList,
] as const;

export const JOINTS_OPTION = [
  "--joints <model|name|a,b,…>",
  "pose: score only these joints, or those of this model or skeleton (default: all that the model shares with the data)",
  parseNameList,
] as const;

export const CATEGORY_OPTION = [
  "--category <name|id>",
  "pose: the only category to read, in a dataset that has several",
] as const;

export const POSE_MODEL_OPTION = [
  "--pose-model <model>",
  "action: the pose model that extracts keypoints (default: the one that a keypoint model was trained with)",
] as const;

export const OVERWRITE_OPTION = ["--overwrite", "replace --out if it exists"] as const;

export function addHardwareOptions(command: Command, defaultPrecision: string): Command {
  return command
    .optionsGroup(OPTION_GROUPS.hardware)
    .option(...DEVICE_OPTION)
    .option("--precision <type>", `auto, bfloat16, float32 (fp32) or float64 (default: ${defaultPrecision})`);
}

export function addInferenceOptions(command: Command): Command {
  command
    .optionsGroup(OPTION_GROUPS.inference)
    .option("--flip", "pose: average with the horizontally flipped crop (the default)")
    .option("--no-flip", "pose: disable the flip test")
    .option("--fuse <model>", "action: add a model to the ensemble, of any stream; repeatable", appendValue)
    .option("--fusion <kind>", "action: average probabilities (the default) or logits")
    .option(...POSE_MODEL_OPTION);
  return addHardwareOptions(command, "float32");
}

export function addSplitOptions(command: Command): Command {
  return command
    .optionsGroup(OPTION_GROUPS.data)
    .option(
      "--partition <path>",
      "gait: OpenGait's list of training and test subjects; action: the directory of the split files",
    )
    .option("--split <n>", "action: UCF101 or HMDB51 split, 1 to 3 (default: the model's, else 1)", parseNumber)
    .option(
      "--columns <name=role,…>",
      "action: roles of a table's columns: video, label, start, end, person, split or ignore",
      parseColumnRoles,
    )
    .option(
      "--protocol <name>",
      "gait: casia-b, gait3d, ccpg, sustech1k, oumvlp, grew, freegait, listed or default (default: inferred from the data)",
    );
}

export function addBackgroundOptions(command: Command): Command {
  return command
    .optionsGroup(OPTION_GROUPS.data)
    .option(
      "--background <class>",
      "action: class of the intervals between annotated segments (default: the model's, else background)",
    )
    .option("--no-background", "action: exclude those intervals");
}

/** Adds the options that determine the splits and the preprocessing of a sample. */
export function addDataOptions(command: Command): Command {
  command
    .optionsGroup(OPTION_GROUPS.data)
    .option("--data <path>", "dataset directory or annotation file; repeatable", appendValue)
    .option(...CATEGORY_OPTION)
    .option(...SKELETON_OPTION);
  return addSplitOptions(command)
    .optionsGroup(OPTION_GROUPS.model)
    .option("--model <name|file>", "architecture (see below), or the path of a module that defines one")
    .option("--size <n|HxW>", "pose, action: input size in pixels")
    .option("--frames <n>", "gait, action: frames per training clip", parseNumber)
    .option("--stream <name>", "action: rgb, flow or keypoints (default: keypoints with --pose-model, else rgb)")
    .option(...POSE_MODEL_OPTION)
    .optionsGroup("Recipe:")
    .option("--recipe <name|file>", "base recipe (see below), which the other options override")
    .option("--set <key=value>", "override any recipe key, such as loss.alpha=0.9; repeatable", parseOverride)
    .option("--seed <n>", "seed for weight initialization, batch order and augmentation", parseNumber);
}

export function addTrainingOptions(command: Command, { isMethodRepeatable = false } = {}): Command {
  addDataOptions(command)
    .optionsGroup(OPTION_GROUPS.data)
    .option(...JOINTS_OPTION)
    .option("--skip-unreadable", "exclude unreadable files instead of failing")
    .optionsGroup(OPTION_GROUPS.model)
    .option("--init <model>", "initialize from this model's weights")
    .optionsGroup(OPTION_GROUPS.training);
  const methodHelp = "loss: fpd, gaitkd, lgkd, one of their loss terms, a baseline such as kd, or the path of a module";
  if (isMethodRepeatable) command.option("--method <name|file>", `${methodHelp}; repeatable`, appendValue);
  else command.option("--method <name|file>", methodHelp);
  command
    .option("--steps <n>", "training length in optimizer steps", parseNumber)
    .option("--epochs <n>", "training length in epochs, instead of --steps", parseNumber)
    .option("--minutes <n>", "time limit of the whole command, instead of --steps", parseNumber)
    .option("--batch <n>", "global batch size, over all processes", parseNumber)
    .option("--accumulate <n>", "micro-batches per step, to save memory by gradient accumulation", parseNumber)
    .option("--lr <rate>", "learning rate", parseNumber);
  return addHardwareOptions(command, "auto")
    .option(...PROCESSES_OPTION)
    .optionsGroup(OPTION_GROUPS.output)
    .option("--out <directory>", "run directory (default: a new one under runs/)")
    .option("--overwrite", "replace an existing run in --out");
}

/** Adds the options that determine the unlabelled samples and the teachers' predictions for them. */
export function addUnlabelledOptions(command: Command): Command {
  return command
    .optionsGroup("Distillation:")
    .option("--teacher <model>", "teacher model; repeatable", appendValue)
    .option("--unlabelled <path>", "unlabelled images, videos or gait sequences; repeatable", appendValue)
    .option(
      "--detector <model>",
      "pose: person detector for unlabelled data; with none, the teacher locates one person",
    )
    .option("--boxes <file>", "pose: COCO file of the person boxes in the unlabelled data, instead of a detector");
}

export function addDistillationOptions(command: Command): Command {
  return addUnlabelledOptions(command)
    .option(
      "--teacher-precision <name>",
      "int8, if it passes an accuracy check, or float (default: int8 for long runs on a CPU)",
    )
    .option(
      "--bank [views]",
      `cache teacher outputs on disk; gait, action: cached views per sample (default: ${DEFAULT_BANK_VIEW_COUNT})`,
      parseNumber,
    )
    .option(...SEGMENTER_OPTION)
    .option(
      "--alpha <weight>",
      "pose: weight of the distillation loss (default: 0.5); action: weight of the sample-wise loss (default: 40)",
      parseNumber,
    );
}

/** The flags whose recipe key differs from their name. */
const RECIPE_KEY_BY_FLAG: Readonly<Record<string, string>> = { lr: "optimizer.lr", alpha: "loss.alpha" };

/** Lists the tasks whose recipe schema has the dotted `key`. */
function listTasksWithRecipeKey(key: string): string[] {
  const path = key.split(".");
  return listTaskSpecs()
    .filter(({ recipeSpec }) => listSchemaKeys(recipeSpec.schema, path.slice(0, -1)).includes(path[path.length - 1]))
    .map(({ name }) => name);
}

/** Rejects a flag that only other tasks have. An unknown `task` is left for the library to report. */
function assertFlagsMatchTask(task: string, flags: readonly string[]): void {
  if (!listTaskSpecs().some(({ name }) => name === task)) return;
  for (const flag of flags) {
    const supportedTasks = listTasksWithRecipeKey(RECIPE_KEY_BY_FLAG[flag] ?? flag);
    if (supportedTasks.length > 0 && !supportedTasks.includes(task)) {
      throw new UserError(
        `--${kebabCase(flag)} is for ${supportedTasks.join(" and ")}, not ${task}. Remove the option.`,
      );
    }
  }
}

/** Converts the flags of `addDataOptions`, `addTrainingOptions` and `addDistillationOptions` to library options. */
export function toRecipeOptions(task: string, { set = {}, ...flags }: RawConfig): RawConfig {
  assertFlagsMatchTask(task, Object.keys(flags));
  const { lr, alpha, ...options } = flags;
  const nestedOptions = Object.entries({ lr, alpha })
    .filter(([, value]) => value !== undefined)
    .map(([flag, value]) => expandDottedKey(RECIPE_KEY_BY_FLAG[flag], value));
  return [...nestedOptions, set as RawConfig].reduce((merged, overrides) => mergeConfig(merged, overrides), options);
}

/** Commander parses `--no-background` as false, which the library expects as null. */
export function normalizeBackgroundOption<Options extends object>(options: Options): Options {
  return "background" in options && options.background === false ? { ...options, background: null } : options;
}
