// The commands that correct and extend a pose model.

import { dirname } from "node:path";
import type { Command } from "commander";
import * as lissom from "../../api/index.js";
import { mean, sum } from "../../core/math.js";
import type { RawConfig } from "../../tasks/recipe-resolution.js";
import { addCommand } from "../command.js";
import { formatRunResult } from "../format.js";
import { CATEGORY_OPTION, DEVICE_OPTION, OPTION_GROUPS, SKELETON_OPTION, toRecipeOptions } from "../options.js";
import { appendValue, parseNameList, parseNumber, parseOverride } from "../parsers.js";

function formatPrelabelResult(result: lissom.PrelabelResult): string {
  const { out, images, annotations, cvatLabels, candidateCount, candidateUncertainty } = result;
  const personCount = sum(images.map((image) => image.personCount));
  const uncertainty = mean(images.map((image) => image.uncertainty));
  return [
    `Wrote ${images.length} of ${candidateCount} candidate frames to ${out}, with ${personCount} model-labelled poses.`,
    `Their mean uncertainty is ${uncertainty.toFixed(2)}, and that of all candidates is ${candidateUncertainty.toFixed(2)}.`,
    "",
    "To correct them in CVAT:",
    `  1. Create a task with the images in ${dirname(images[0].image)}, and paste ${cvatLabels} into its Raw labels.`,
    `  2. Upload ${annotations} as "COCO Keypoints 1.0".`,
    `  3. Export the task in that format, and unpack it over ${out}.`,
  ].join("\n");
}

export function addCorrectionCommands(program: Command): void {
  addCommand(program, {
    usage: "prelabel <model> <input...>",
    description: "write diverse, uncertain frames as a COCO dataset to correct",
    handler: lissom.prelabel,
    formatResult: formatPrelabelResult,
    examples: [
      "prelabel pose.onnx videos --count 200 --out labels",
      "prelabel pose.onnx gym.mp4 --add-joints left_plate,right_plate --out bar",
    ],
  })
    .optionsGroup(OPTION_GROUPS.output)
    .requiredOption("--out <directory>", "dataset directory, which must be absent or empty")
    .option("--count <n>", "number of frames to select (default: 100)", parseNumber)
    .option("--add-joints <a,b,…>", "joints to append to the skeleton, without labels", parseNameList)
    .optionsGroup(OPTION_GROUPS.inference)
    .option(
      "--detector <file|hf:name|none>",
      "person detector (default: hf:opencv/object_detection_yolox); none finds one subject per frame",
    )
    .option(...DEVICE_OPTION);

  addCommand(program, {
    usage: "extend <model>",
    description: "add joints to a model, from labels of only those joints",
    handler: (model: string, flags: RawConfig) => lissom.extend(model, toRecipeOptions("pose", flags)),
    formatResult: formatRunResult,
    needsGracefulShutdown: () => true,
    examples: ["extend runs/student/model.safetensors --data bar --out runs/bar"],
  })
    .optionsGroup(OPTION_GROUPS.data)
    .requiredOption("--data <path>", "dataset with the joints to add; repeatable", appendValue)
    .option(...CATEGORY_OPTION)
    .option(...SKELETON_OPTION)
    .optionsGroup(OPTION_GROUPS.training)
    .option("--steps <n>", "training length in optimizer steps", parseNumber)
    .option("--minutes <n>", "time limit of the whole command, instead of --steps", parseNumber)
    .option("--set <key=value>", "override any recipe key, such as batch=8; repeatable", parseOverride)
    .option(...DEVICE_OPTION)
    .optionsGroup(OPTION_GROUPS.output)
    .option("--out <directory>", "run directory (default: a new one under runs/)")
    .option("--overwrite", "replace an existing run in --out");
}
