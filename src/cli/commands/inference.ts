import type { Command } from "commander";
import * as lissom from "../../api/index.js";
import { addCommand } from "../command.js";
import { formatGallerySummary, formatIdentifyResult, formatPredictions } from "../format-predictions.js";
import { addInferenceOptions, DEVICE_OPTION, OPTION_GROUPS, SEGMENTER_OPTION } from "../options.js";
import { parseNumber, parseNumberList } from "../parsers.js";

const GALLERY_GROUP = "Gallery:";

export function addInferenceCommands(program: Command): void {
  const predict = addCommand(program, {
    usage: "predict <model> <input...>",
    description: "run a model on images, videos, gait sequences, or directories",
    handler: lissom.predict<lissom.TaskName>,
    formatResult: formatPredictions,
    // An interrupted job must remove its partial overlay files.
    needsGracefulShutdown: ({ draw }) => Boolean(draw),
    examples: [
      "predict pose video.mp4 --draw poses.mp4",
      "predict pose.onnx squats.mp4 --detector none --repetitions --csv squats.csv",
      "predict pose.onnx images --coco results.json",
      "predict action.onnx workout.mp4 --json",
    ],
  })
    .optionsGroup(OPTION_GROUPS.output)
    .option("--draw <path>", "pose: write overlays to an image or MP4 file for one input, otherwise to a directory")
    .option("--coco <file>", "pose: also write the results in COCO format")
    .option("--csv <file>", "pose: also write each frame's keypoints and angles as a table")
    .option("--overwrite", "replace --coco or --csv if it exists")
    .optionsGroup("Detection and tracking:")
    .option(
      "--detector <file|hf:name|none>",
      "pose: YOLOX or Ultralytics ONNX model (default: hf:opencv/object_detection_yolox); none for one person in each input",
    )
    .option("--boxes <file>", "pose: person boxes as COCO results or annotations, instead of a detector")
    .option("--smooth", "pose: smooth the keypoints in video with a One Euro filter (the default)")
    .option("--no-smooth", "pose: disable smoothing")
    .option(
      "--min-detection-score <score>",
      "pose, --detector none: finds a static person (default: 0.55)",
      parseNumber,
    )
    .option("--min-tracking-score <score>", "pose, --detector none: keeps a moving person (default: 0.25)", parseNumber)
    .option(
      "--min-keypoint-score <score>",
      "pose: what each keypoint of an angle needs in video (default: 0.2)",
      parseNumber,
    )
    .option(...SEGMENTER_OPTION)
    .optionsGroup("Repetitions:")
    .option("--repetitions", "pose: count the repetitions of any cyclic movement in video")
    .option("--angle <name>", "pose: count by this angle instead, such as left_knee")
    .option(
      "--angle-thresholds <low,high>",
      "pose: the degrees that --angle crosses in each repetition",
      parseNumberList,
    );
  predict
    .optionsGroup(OPTION_GROUPS.inference)
    .option(
      "--threshold <probability>",
      "action: a window with a lower top probability is unknown (default: the model's)",
      parseNumber,
    );
  addInferenceOptions(predict);

  addCommand(program, {
    usage: "serve <model...>",
    description: "run models live in a browser, on a camera or a dropped file",
    handler: lissom.serve,
    formatResult: ({ url }) => `Open ${url} in a browser on this machine. Ctrl+C stops the server.`,
    examples: ["serve pose.onnx", "serve pose.onnx action.onnx --port 8080"],
  })
    .option("--port <n>", "port to listen on (default: any free port)", parseNumber)
    .option(
      "--detector <model>",
      "pose: YOLOX or Ultralytics ONNX file or hf: name, to detect several people (default: none)",
    )
    .option(...SEGMENTER_OPTION);
}

export function addGalleryCommands(program: Command): void {
  addCommand(program, {
    usage: "enroll <model> <sequences...>",
    description: "add gait sequences of consenting people to a gallery",
    handler: lissom.enroll,
    formatResult: formatGallerySummary,
    examples: [
      "enroll gait.onnx corridor.mp4 --name Ann --gallery people.gallery",
      "enroll gait.onnx subjects --gallery people.gallery",
    ],
  })
    .optionsGroup(GALLERY_GROUP)
    .requiredOption("--gallery <file>", "gallery file, which is created if it does not exist")
    .option("--name <person>", "the person's name; without it, pass a directory with one subdirectory per person")
    .optionsGroup(OPTION_GROUPS.inference)
    .option(...SEGMENTER_OPTION)
    .option(...DEVICE_OPTION);

  addCommand(program, {
    usage: "identify <model> <sequences...>",
    description: "rank the people in a gallery for each gait sequence",
    handler: lissom.identify,
    formatResult: formatIdentifyResult,
    examples: ["identify gait.onnx today.mp4 --gallery people.gallery"],
  })
    .optionsGroup(GALLERY_GROUP)
    .requiredOption("--gallery <file>", "gallery file")
    .option("--top <n>", "number of candidates to list (default: 5)", parseNumber)
    .option("--threshold <distance>", "distance above which a person is unknown (default: the model's)", parseNumber)
    .optionsGroup(OPTION_GROUPS.inference)
    .option(...SEGMENTER_OPTION)
    .option(...DEVICE_OPTION);

  addCommand(program, {
    usage: "gallery <file>",
    description: "list the people in a gallery",
    handler: lissom.gallery,
    formatResult: formatGallerySummary,
    examples: ["gallery people.gallery", "gallery people.gallery --remove Ann"],
  }).option("--remove <person>", "remove this person before listing");
}
