import { createHash } from "node:crypto";
import { createReadStream, existsSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { pipeline } from "node:stream/promises";
import type { ActionCard, KeypointInput } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { resolveModelFile } from "../../models/model-paths.js";
import { isHubName } from "../../platform/hub.js";
import { assertSkeletonMatches, type PoseSource } from "../../runtime/action/keypoints.js";
import { isOnnxPath } from "../../runtime/onnx-file.js";
import { createPoseEstimator } from "../../runtime/pose/estimator.js";
import { PoseTracker } from "../../runtime/pose/tracker.js";
import type { PoseModelOpener } from "../../train/data-module.js";

export interface OpenPoseModel extends PoseSource {
  readonly path: string;
  /** The digest of the weights, which a model and its exports share. */
  readonly fingerprint: string;
  /** The digest of the file, which differs between exports of different precision. */
  readonly fileDigest: string;
}

interface PoseModelOptions {
  readonly openPoseModel?: PoseModelOpener;
  readonly notify: JobEventListener;
  /** The pose model of every keypoint model, whichever it was trained with. */
  readonly overridePath?: string;
  /** The pose model of a keypoint model whose own is not found. */
  readonly fallbackPath?: string;
  /** The paths of the action models. An exported pose model is looked for beside them. */
  readonly actionModelPaths: readonly string[];
}

async function computeFileDigest(file: string): Promise<string> {
  const hash = createHash("sha256");
  await pipeline(createReadStream(file), hash);
  return hash.digest("hex");
}

/** Finds and opens the pose models of keypoint models, each one once. */
export class PoseModelPool implements AsyncDisposable {
  readonly #resources = new AsyncDisposableStack();
  readonly #modelsByPath = new Map<string, Promise<OpenPoseModel>>();
  readonly #modelsByInput = new Map<string, Promise<OpenPoseModel>>();

  constructor(private readonly options: PoseModelOptions) {}

  open(path: string): Promise<OpenPoseModel> {
    return this.#modelsByPath.getOrInsertComputed(path, async () => {
      if (!this.options.openPoseModel) throw new Error("PoseModelPool requires openPoseModel for the keypoint stream.");
      const predictor = await this.options.openPoseModel(path);
      this.#resources.defer(() => predictor.dispose());
      const { card, fingerprint } = predictor;
      if (card.task !== "pose") {
        throw new UserError(`--pose-model ${path} is a model of the ${card.task} task. Pass a pose model.`);
      }
      const estimator = createPoseEstimator({ ...predictor, card }, false);
      const fileDigest = await computeFileDigest(await resolveModelFile(path));
      return { path, card, fingerprint, fileDigest, track: (options) => new PoseTracker(estimator, options) };
    });
  }

  /** Returns the pose model that extracts the keypoints of `input`. Throws if none is found or if it lacks a joint. */
  resolve(input: KeypointInput): Promise<OpenPoseModel> {
    return this.#modelsByInput.getOrInsertComputed(JSON.stringify([input.poseModel, input.skeleton]), async () => {
      const { overridePath, fallbackPath, notify } = this.options;
      const { source, fingerprint } = input.poseModel;
      const path = overridePath ?? (await this.#findTrainingPoseModel(input)) ?? fallbackPath;
      if (path === undefined) {
        throw new UserError(
          `The keypoint model was trained with the pose model ${source}, which is missing or has changed. Pass it with --pose-model.`,
        );
      }
      const model = await this.open(path);
      assertSkeletonMatches(input, model.card, path);
      if (model.fingerprint !== fingerprint) {
        notify(createNoteEvent(`${path} replaces the pose model ${source}, which may lower the accuracy.`));
      }
      return model;
    });
  }

  /** Opens the pose model of each keypoint model among `cards`, so that its errors are not attributed to a clip. */
  async resolveAll(cards: readonly ActionCard[]): Promise<void> {
    for (const { input } of cards) if (input.stream === "keypoints") await this.resolve(input);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#resources.disposeAsync();
  }

  async #findTrainingPoseModel({ poseModel: { source, fingerprint } }: KeypointInput): Promise<string | undefined> {
    const siblingPaths = this.options.actionModelPaths.map((path) => join(dirname(path), basename(source)));
    // An export has only the file name, which is not relative to the working directory.
    const recordedPaths = source === basename(source) ? [] : [source];
    for (const path of [...recordedPaths, ...siblingPaths.filter(isOnnxPath)]) {
      if ((isHubName(path) || existsSync(path)) && (await this.open(path)).fingerprint === fingerprint) return path;
    }
    return undefined;
  }
}
