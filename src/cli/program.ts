import { createRequire } from "node:module";
import { Command } from "commander";
import { addCorrectionCommands } from "./commands/correction.js";
import { addGalleryCommands, addInferenceCommands } from "./commands/inference.js";
import { addModelCommands } from "./commands/models.js";
import { addSetupCommands, addToolCommands } from "./commands/tools.js";
import { addTrainingCommands } from "./commands/training.js";
import { formatHelpFooter } from "./help.js";

const { version, description } = createRequire(import.meta.url)("../../package.json");

const EXAMPLES = [
  "demo",
  "predict pose video.mp4 --draw poses.mp4",
  "distill pose --data photos --teacher teacher.safetensors --out runs/student",
  "export runs/student/model.safetensors --out pose.onnx",
  "distill --help",
];

export const program = new Command("lissom")
  .description(description)
  .version(version)
  .enablePositionalOptions()
  .exitOverride()
  .addHelpText("after", () => formatHelpFooter({ lists: ["tasks"], examples: EXAMPLES }));

addSetupCommands(program.commandsGroup("Getting started:"));
addTrainingCommands(program.commandsGroup("Training:"));
addModelCommands(program.commandsGroup("Evaluation and conversion:"));
addInferenceCommands(program.commandsGroup("Inference:"));
addCorrectionCommands(program.commandsGroup("Pose correction:"));
addGalleryCommands(program.commandsGroup("Gait identification:"));
addToolCommands(program.commandsGroup("Tools:"));
program.helpCommand("help [command]", "display help for a command");
