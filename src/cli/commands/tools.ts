import type { Command } from "commander";
import * as lissom from "../../api/index.js";
import { addCommand } from "../command.js";
import { formatBenchResult, formatDemoResult, formatDiagnosis } from "../format.js";
import { formatHelpFooter } from "../help.js";
import { addHardwareOptions, DEVICE_OPTION } from "../options.js";
import { parseNumber } from "../parsers.js";
import { progressDisplay } from "../progress.js";

export function addSetupCommands(program: Command): void {
  addCommand(program, {
    usage: "demo [task]",
    description: "train a teacher, a control and a student on synthetic data",
    handler: lissom.demo,
    formatResult: formatDemoResult,
    needsGracefulShutdown: () => true,
    lists: ["tasks"],
    examples: ["demo", "demo gait --out runs/gait-demo"],
  })
    .option("--out <directory>", "output directory (default: a new one under runs/)")
    .option("--steps <n>", "optimizer steps in each run", parseNumber)
    .option(...DEVICE_OPTION);

  addCommand(program, {
    usage: "doctor",
    description: "set up libtorch, and list the available devices",
    handler: lissom.doctor,
    formatResult: formatDiagnosis,
    examples: ["doctor"],
  });
}

export function addToolCommands(program: Command): void {
  const bench = addCommand(program, {
    usage: "bench <task|model>",
    description: "time a task's training step, or a model's forward pass",
    handler: lissom.bench,
    formatResult: formatBenchResult,
    lists: ["tasks"],
    examples: ["bench pose --job student", "bench pose.onnx --backend wasm --threads 1"],
  })
    .optionsGroup("Benchmark:")
    .option("--job <name>", "distill, student or infer (default: distill for a task)")
    .option("--batch <n>", "batch size", parseNumber)
    .option("--teacher-precision <name>", "int8 or float (default: int8 on a CPU with fast int8 instructions)")
    .optionsGroup("ONNX files:")
    .option("--backend <name>", "native or wasm (default: native if it is installed)")
    .option("--threads <n>", "number of threads (default: one per core)", parseNumber);
  addHardwareOptions(bench, "auto");

  program
    .command("run <script> [args...]")
    .description("run a TypeScript script that imports lissom/engine")
    .passThroughOptions()
    .addHelpText("after", () => formatHelpFooter({ examples: ["run script.ts --script-option 3"] }))
    .action((script: string, args: string[]) => lissom.runScript(script, args, { onEvent: progressDisplay.show }));
}
