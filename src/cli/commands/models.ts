import type { Command } from "commander";
import * as lissom from "../../api/index.js";
import { addCommand } from "../command.js";
import { formatEvaluation, formatExportResult, formatImportResult } from "../format.js";
import {
  addBackgroundOptions,
  addInferenceOptions,
  addSplitOptions,
  CATEGORY_OPTION,
  JOINTS_OPTION,
  normalizeBackgroundOption,
  OPTION_GROUPS,
  OVERWRITE_OPTION,
  POSE_MODEL_OPTION,
  PROCESSES_OPTION,
  SEGMENTER_OPTION,
  SKELETON_OPTION,
} from "../options.js";
import { appendValue, parseNameList, parseNumber, parseNumberList, rejectRepeat } from "../parsers.js";

export function addModelCommands(program: Command): void {
  const evaluate = addCommand(program, {
    usage: "eval <model>",
    description: "evaluate a model on the test split, or else the validation split",
    handler: (model: string, options: lissom.EvaluateOptions) =>
      lissom.evaluate(model, normalizeBackgroundOption(options)),
    formatResult: formatEvaluation,
    examples: [
      "eval runs/student/model.safetensors --data photos",
      "eval rgb.safetensors --fuse flow.safetensors --data clips",
    ],
  })
    .optionsGroup(OPTION_GROUPS.data)
    .requiredOption("--data <path>", "dataset directory or annotation file; repeatable", appendValue)
    .option("--boxes <file>", "pose: detected boxes in COCO results format, instead of the ground-truth boxes")
    .option(...CATEGORY_OPTION)
    .option(...SKELETON_OPTION)
    .option(...JOINTS_OPTION);
  addBackgroundOptions(addSplitOptions(evaluate));
  addInferenceOptions(evaluate).option(...PROCESSES_OPTION);

  const score = addCommand(program, {
    usage: "score <task>",
    description: "compute metrics for another program's predictions",
    handler: (task: lissom.TaskName, options: lissom.ScoreOptions<lissom.TaskName>) =>
      lissom.score(task, normalizeBackgroundOption(options)),
    formatResult: formatEvaluation,
    lists: ["tasks"],
    examples: [
      "score pose --data annotations/val.json --predictions results.json",
      "score gait --data silhouettes --baseline energy-image",
    ],
  })
    .optionsGroup("Predictions:")
    .option("--predictions <file>", "COCO results, an array of poses, embeddings, or class scores")
    .option("--baseline <name>", "gait: energy-image, instead of --predictions")
    .optionsGroup(OPTION_GROUPS.data)
    .requiredOption("--data <path>", "dataset directory or ground-truth file", rejectRepeat)
    .option(...CATEGORY_OPTION);
  addBackgroundOptions(addSplitOptions(score));

  addCommand(program, {
    usage: "import <task> <file>",
    description: "convert a .pth, safetensors or ONNX file to a lissom model",
    handler: lissom.importModel<lissom.TaskName>,
    formatResult: formatImportResult,
    lists: ["tasks", "models"],
    examples: [
      "import pose movenet.onnx --out teacher.onnx",
      "import pose hourglass.pth --out teacher.safetensors --data photos",
      "import action x3d.onnx --out teacher.onnx --classes names.txt --channels rgb",
    ],
  })
    .optionsGroup(OPTION_GROUPS.output)
    .requiredOption("--out <model>", "output file: .onnx for an ONNX input, otherwise .safetensors")
    .option(...OVERWRITE_OPTION)
    .optionsGroup(OPTION_GROUPS.model)
    .option("--model <name>", "architecture (default: inferred from the weights)")
    .option("--licence <terms>", "licence of the weights, recorded in the model card")
    .option("--origin <program>", "pose: fpd, pytorch-pose or mmpose (default: inferred from the file)")
    .optionsGroup("Preprocessing:")
    .option("--data <path>", "labelled data on which to choose the input format by score; repeatable", appendValue)
    .option(...CATEGORY_OPTION)
    .option("--size <n|HxW>", "input size in training; this or --data is required unless the file determines it")
    .option("--frames <n>", "action: frames per clip (default for I3D: 64)", parseNumber)
    .option("--stride <n>", "action: step between a clip's frames, at 25 fps (default: 1)", parseNumber)
    .option("--channels <order>", "rgb or bgr; this or --data is required unless the file determines it")
    .option("--range <n>", "ONNX: maximum pixel value before --mean and --std: 1 or 255 (default: 1)", parseNumber)
    .option(
      "--mean <a,b,c>",
      "ONNX: mean subtracted from the input (default: ImageNet's, unless --range or --std is set)",
      parseNumberList,
    )
    .option("--std <a,b,c>", "ONNX: standard deviation by which the input is then divided", parseNumberList)
    .optionsGroup("Postprocessing:")
    .option("--output <name>", "ONNX: output to read; repeatable (default: inferred)", appendValue)
    .option(
      "--skeleton <name|file|a,b,…>",
      "pose: lsp, mpii, coco, or joint names; this or --data is required unless the file determines it",
      parseNameList,
    )
    .option(
      "--keypoint-values <a,b,…>",
      "pose, ONNX: values of each keypoint in a coordinate output: x, y, score, logit or ignore",
      (text: string) => text.split(",").map((value) => value.trim()),
    )
    .option("--keypoint-units <name>", "pose, ONNX: units of those coordinates: pixels, normalized or centered")
    .option("--udp", "pose: heatmap corners align with the input's corners (UDP), as in ViTPose")
    .option("--classes <file|a,b,…>", "action: class names, in the checkpoint's order", parseNameList);

  const exportCommand = addCommand(program, {
    usage: "export <model>",
    description: "export a model to ONNX, and verify the file",
    handler: lissom.exportModel,
    formatResult: formatExportResult,
    examples: [
      "export runs/student/model.safetensors --out pose.onnx",
      "export runs/student/model.safetensors --out pose.onnx --precision int8 --unlabelled videos",
    ],
  })
    .optionsGroup(OPTION_GROUPS.output)
    .requiredOption("--out <file>", "output .onnx file")
    .option(...OVERWRITE_OPTION)
    .option("--precision <type>", "fp32 or float32, fp16 or float16, or int8 (default: fp32)")
    .optionsGroup(OPTION_GROUPS.data)
    .option("--data <path>", "dataset to evaluate the model and its export on; repeatable", appendValue)
    .option(
      "--unlabelled <path>",
      "images, videos or sequences to calibrate on and to measure agreement on; int8 requires this or --data; repeatable",
      appendValue,
    )
    .option("--detector <model>", "pose: person detector for --unlabelled, or none")
    .option(...SEGMENTER_OPTION)
    .option(...CATEGORY_OPTION)
    .option(...SKELETON_OPTION);
  addSplitOptions(exportCommand).option(...POSE_MODEL_OPTION);
}
