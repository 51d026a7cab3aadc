import type { Command } from "commander";
import * as lissom from "../../api/index.js";
import type { RawConfig } from "../../tasks/recipe-resolution.js";
import { addCommand } from "../command.js";
import { formatCheckResult, formatComparison, formatRunResult } from "../format.js";
import {
  addDataOptions,
  addDistillationOptions,
  addTrainingOptions,
  addUnlabelledOptions,
  DEVICE_OPTION,
  OPTION_GROUPS,
  PROCESSES_OPTION,
  toRecipeOptions,
} from "../options.js";
import { parseNumber, parseSweep } from "../parsers.js";

/** Training saves a checkpoint before it exits. */
const needsGracefulShutdown = (): boolean => true;

async function runCheck(task: lissom.TaskName, flags: RawConfig): Promise<lissom.CheckResult> {
  const result = await lissom.check(task, toRecipeOptions(task, flags));
  if (result.problems.length > 0) process.exitCode = 2;
  return result;
}

export function addTrainingCommands(program: Command): void {
  const check = addCommand(program, {
    usage: "check <task>",
    description: "validate a dataset, count its samples, and preview its labels",
    handler: runCheck,
    formatResult: formatCheckResult,
    lists: ["tasks", "models", "recipes"],
    examples: [
      "check pose --data photos",
      "check pose --unlabelled videos",
      "check action --data clips --set holdOut=0.3",
    ],
  });
  addUnlabelledOptions(addDataOptions(check))
    .optionsGroup(OPTION_GROUPS.output)
    .option("--out <path>", "contact sheet file, or a directory for it (default: runs/check-TASK.png)");

  const train = addCommand(program, {
    usage: "train <task>",
    description: "train a model on labels only",
    handler: (task: lissom.TaskName, flags: RawConfig) => lissom.train(task, toRecipeOptions(task, flags)),
    formatResult: formatRunResult,
    needsGracefulShutdown,
    lists: ["tasks", "models", "recipes"],
    examples: [
      "train pose --data photos --model resnet50 --out runs/teacher",
      "train gait --data silhouettes --recipe cpu",
      "train action --data clips --stream flow --steps 400",
    ],
  });
  addTrainingOptions(train);

  const distill = addCommand(program, {
    usage: "distill <task>",
    description: "train a student on labels and teacher outputs",
    handler: (task: lissom.TaskName, flags: RawConfig) => lissom.distill(task, toRecipeOptions(task, flags)),
    formatResult: formatRunResult,
    needsGracefulShutdown,
    lists: ["tasks", "models", "recipes"],
    examples: [
      "distill pose --data photos --teacher teacher.safetensors --out runs/student",
      "distill pose --unlabelled videos",
      "distill gait --data silhouettes --teacher teacher.safetensors --bank 32",
      "distill action --data clips --teacher teacher.safetensors --method kd",
    ],
  });
  addTrainingOptions(addDistillationOptions(distill));

  const compare = addCommand(program, {
    usage: "compare <task>",
    description: "train students and a control, and test the significance of the gain",
    handler: (task: lissom.TaskName, flags: RawConfig) => lissom.compare(task, toRecipeOptions(task, flags)),
    formatResult: formatComparison,
    needsGracefulShutdown,
    lists: ["tasks", "models", "recipes", "tables"],
    examples: [
      "compare pose --data photos --teacher teacher.safetensors --sweep alpha=0.5,0.95",
      "compare action --data clips --teacher teacher.safetensors --method lgkd --method kd",
      "compare action --recipe table-terms --data UCF101 --teacher i3d.safetensors",
    ],
  })
    .optionsGroup("Comparison:")
    .option("--sweep <key=a,b,…>", "train one student for each value of a recipe key; repeatable", parseSweep)
    .option("--seeds <n>", "number of seeds for each model (default: 3)", parseNumber)
    .option("--equal-compute", "with --unlabelled: train the control on as many samples as each student");
  addTrainingOptions(addDistillationOptions(compare), { isMethodRepeatable: true });

  addCommand(program, {
    usage: "resume <run>",
    description: "continue a run or a comparison from its checkpoints",
    handler: lissom.resume<lissom.RunResult | lissom.Comparison>,
    formatResult: (result) => ("students" in result ? formatComparison(result) : formatRunResult(result)),
    needsGracefulShutdown,
    examples: ["resume runs/student", "resume runs/comparison --seeds 5"],
  })
    .optionsGroup(OPTION_GROUPS.training)
    .option("--seeds <n>", "extend a comparison to this many seeds", parseNumber)
    .option("--skip-unreadable", "action: skip the unreadable clips of a lazily validated dataset")
    .optionsGroup(OPTION_GROUPS.hardware)
    .option(...DEVICE_OPTION)
    .option(...PROCESSES_OPTION);

  addCommand(program, {
    usage: "report <run>",
    description: "regenerate the report.html of a run or a comparison",
    handler: (run: string) => lissom.report(run),
    formatResult: ({ report }) => `Wrote ${report}`,
    examples: ["report runs/student"],
  });
}
