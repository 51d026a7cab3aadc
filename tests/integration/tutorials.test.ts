import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, renameSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, onTestFinished, test } from "vitest";
import { range } from "../../src/core/math.js";
import { Random } from "../../src/core/random.js";
import { writeSafetensors } from "../../src/formats/safetensors.js";
import { input } from "../../src/graph/layers.js";
import { initialWeights } from "../../src/graph/weights.js";
import { buildMobileNetStages } from "../../src/models/mobilenet.js";
import { buildResnetStages } from "../../src/models/resnet.js";
import { getCacheDirectory } from "../../src/platform/cache.js";
import { openExportedModel } from "../../src/runtime/node/session.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { startMockHub } from "../support/hub.js";
import { writeArmModel, writeYoloxModel } from "../support/onnx-networks.js";
import { createSyntheticPoseDirectory } from "../support/runs.js";
import { createArmScene, createTiledBackground, drawWalkingPerson } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { encodeClip } from "../support/video.js";

const ROOT = join(import.meta.dirname, "../..");
const MAIN = join(ROOT, "dist/cli/main.js");
const SUBJECT_NAMES = "ann ben cem dee eli fay gus hal ida jon".split(" ");

async function writeBackboneDirectory(stages) {
  const directory = createTempDirectory();
  const tensors = initialWeights({ features: stages.at(-1) }, 0);
  await writeSafetensors(join(directory, "model.safetensors"), { tensors, metadata: {} });
  return directory;
}

/** Substitutes for the files on the Hub: untrained backbones, and a detector of the markers in synthetic scenes. */
const mobileNetDirectory = await writeBackboneDirectory(buildMobileNetStages(input(3, 64, 64)));
const hubDirectory = await writeBackboneDirectory(buildResnetStages(input(3, 64, 64), 18));
cpSync(writeYoloxModel(), join(hubDirectory, "object_detection_yolox_2022nov.onnx"));

const encodeWalkingVideo = (height) =>
  encodeClip(range(28).map((time) => drawWalkingPerson(createTiledBackground(), 20 + 4 * time, time, { height })));

/** For each task, the synthetic input files of its tutorial, and the options that shorten its training. */
const TUTORIALS = {
  pose: {
    shortRunOptions: "--size 64 --batch 2",
    async createFiles() {
      const photos = await createSyntheticPoseDirectory({ train: 20, validation: 0, test: 0 });
      for (const path of ["images/SPLIT", "annotations/person_keypoints_SPLIT.json"]) {
        renameSync(...["train", "default"].map((split) => join(photos, path.replace("SPLIT", split))));
      }
      const workout = encodeClip(
        range(4).map((time) => createArmScene([100 + 40 * time])),
        { rate: 3 },
      );
      return { photos, "footage/workout.mp4": workout };
    },
  },
  gait: {
    shortRunOptions: "--frames 2 --batch 8",
    async createFiles() {
      const syntheticDirectory = createTempDirectory();
      await writeSyntheticGaitDataset(syntheticDirectory, {
        subjectCount: SUBJECT_NAMES.length,
        views: [90],
        sequencesPerView: 2,
        frameCount: 3,
      });
      const sequences = readdirSync(syntheticDirectory).flatMap((person, index) =>
        ["monday", "friday"].map((day, dayIndex) => [
          `walks/${SUBJECT_NAMES[index]}/${day}`,
          join(syntheticDirectory, person, `walk-${dayIndex + 1}/090`),
        ]),
      );
      const [ann, ben] = [60, 40].map(encodeWalkingVideo);
      return {
        ...Object.fromEntries(sequences),
        "door/ann/monday.mp4": ann,
        "door/ben/monday.mp4": ben,
        "today.mp4": ben,
      };
    },
  },
  action: {
    shortRunOptions: "--frames 2 --batch 2",
    async createFiles() {
      const encodeRandomClip = (...keys) => {
        const random = new Random(...keys);
        return encodeClip(
          range(4).map(() => createArmScene([random.uniform(60, 260)])),
          { rate: 6 },
        );
      };
      const clips = ["squat", "lunge"].flatMap((action) =>
        SUBJECT_NAMES.slice(0, 3).map((person) => [`clips/${action}/${person}.mp4`, encodeRandomClip(action, person)]),
      );
      return { ...Object.fromEntries(clips), "pose.onnx": writeArmModel(), "workout.mp4": encodeRandomClip() };
    },
  },
};

/** Creates a project with `files` and lissom installed, and a cache that has the bridge but no downloaded models. */
async function createUserProject(files) {
  const cwd = createTempDirectory();
  const cache = createTempDirectory();
  for (const [path, source] of Object.entries(files)) cpSync(source, join(cwd, path), { recursive: true });
  mkdirSync(join(cwd, "node_modules"));
  symlinkSync(ROOT, join(cwd, "node_modules/lissom"));
  for (const name of readdirSync(getCacheDirectory()).filter((entry) => entry.startsWith("bridge"))) {
    symlinkSync(join(getCacheDirectory(), name), join(cache, name));
  }
  const hub = await startMockHub(hubDirectory, ["timm/resnet18.a1_in1k", "opencv/object_detection_yolox"], {
    "timm/mobilenetv2_100.ra_in1k": mobileNetDirectory,
  });
  return { cwd, env: { ...process.env, LISSOM_CACHE: cache, HF_ENDPOINT: hub, HF_TOKEN: "" } };
}

async function getServedTask(args, spawnOptions) {
  const server = spawn(process.execPath, [MAIN, ...args], { ...spawnOptions, stdio: ["ignore", "pipe", "inherit"] });
  onTestFinished(() => void server.kill());
  const [url] = /http\S+/.exec((await once(server.stdout, "data"))[0]);
  expect(await (await fetch(url)).text()).toContain("<html");
  await using model = await openExportedModel(`${url}models/0.onnx`);
  return model.card.task;
}

test.each([
  ["pose", /name: 'right_ankle'/],
  ["gait", /person: 'ben'/],
  ["action", /classes.*squat.*timeline/s],
])("the commands and the code of the %s tutorial run as written", async (task, expectedOutput) => {
  const text = readFileSync(join(ROOT, `docs/${task}-tutorial.md`), "utf8");
  const findCodeBlocks = (kind) =>
    [...text.matchAll(new RegExp(`\`\`\`${kind}\n(.*?)\n\`\`\``, "gs"))].map(([, code]) => code);
  const spawnOptions = await createUserProject(await TUTORIALS[task].createFiles());
  const runNode = (...args) => promisify(execFile)(process.execPath, args, spawnOptions);
  const shortRun = `--steps 2 --set validateEvery=2 --device cpu ${TUTORIALS[task].shortRunOptions}`;
  const extraOptions = { train: shortRun, compare: `${shortRun} --seeds 1` };

  const commands = findCodeBlocks("sh").flatMap((block) => block.split("\n").map((line) => line.split(" ")));
  const logs = {};
  for (const [program, ...args] of commands) {
    expect(program).toBe("lissom");
    if (args[0] === "serve") expect(await getServedTask(args, spawnOptions)).toBe(task);
    else logs[args[0]] = (await runNode(MAIN, ...args, ...(extraOptions[args[0]]?.split(" ") ?? []))).stderr;
  }
  // Only the action data has too few held-out groups for a confidence interval, which is reported before training.
  expect(/A confidence interval needs 3.*Writing to/s.test(logs.compare)).toBe(task === "action");
  expect(logs.compare.match(/lissom resume/g)).toHaveLength(1);
  expect(commands.map(([, commandName]) => commandName)).toEqual(
    expect.arrayContaining(["check", "compare", "export", "serve"]),
  );
  expect((await runNode("--input-type=module", "-e", findCodeBlocks("js")[0])).stdout).toMatch(expectedOutput);

  const mentionedPaths = [
    ...findCodeBlocks("text").flatMap((block) => block.split("\n")),
    ...text.match(/(?<=`)runs\/[^`]+/g),
  ];
  expect(mentionedPaths.filter((path) => !existsSync(join(spawnOptions.cwd, path)))).toEqual([]);
});
