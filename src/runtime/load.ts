import type { ActionCard, TaskName } from "../core/card.js";
import { UserError } from "../core/errors.js";
import type { Pixels } from "../core/image.js";
import { getInputSpec } from "../core/input-spec.js";
import { countElements, type NdArray, TYPED_ARRAY_BY_DTYPE } from "../core/ndarray.js";
import { assertSkeletonMatches, type PoseSource } from "./action/keypoints.js";
import { ActionModel } from "./action/model.js";
import type { TimedImage } from "./action/resampler.js";
import { createDetector, type Detector } from "./detection/detector.js";
import type { ThirdPartyModel } from "./detection/image-model.js";
import { createHumanSegmenter, type Segmenter } from "./detection/segmenter.js";
import { GaitModel } from "./gait/model.js";
import { type ClipOptions, getSourceName, iterateUntilAborted, type Platform, type RawImage } from "./platform.js";
import { PoseModel } from "./pose/model.js";
import type { ExportedModel, FileSource, Session, SessionOptions } from "./session.js";

export interface Models<Image> {
  pose: PoseModel<Image>;
  gait: GaitModel<Image>;
  action: ActionModel<Image>;
}

export interface WarmUpOptions extends SessionOptions {
  /** Runs the model once on a blank input, because the first inference also compiles and allocates. */
  readonly warmUp?: boolean;
}

export interface LoadOptions<Task extends TaskName = TaskName> extends WarmUpOptions {
  /** The expected task. It narrows the result type, and a model of another task is rejected. */
  readonly task?: Task;
  /** The loaded pose model that extracts the keypoints of a keypoint action model. The caller disposes of it. */
  readonly poseModel?: { readonly task: "pose" };
}

type ThirdPartyLoader<Model> = (
  source: FileSource,
  options?: WarmUpOptions,
) => Promise<Model & Pick<Session, "dispose">>;

export interface Loaders<Image> {
  /** Loads an ONNX file that `lissom export` wrote. */
  readonly loadModel: <Task extends TaskName = TaskName>(
    source: FileSource,
    options?: LoadOptions<Task>,
  ) => Promise<Models<Image>[Task]>;
  /** Loads a YOLOX or Ultralytics ONNX file as a person detector for a pose model. */
  readonly loadDetector: ThirdPartyLoader<Detector>;
  /** Loads a PP-HumanSeg ONNX file as a person segmenter for a gait model. */
  readonly loadSegmenter: ThirdPartyLoader<Segmenter>;
}

export interface DecodeVideoOptions extends ClipOptions {
  /** Frames are dropped or repeated to give this many per second. The default is 30. */
  readonly frameRate?: number;
}

const BLANK_IMAGE: Pixels = { width: 32, height: 32, channels: 3, data: new Uint8Array(32 * 32 * 3) };

function createUnsupportedInputError(fileName: string, inputName: string): UserError {
  return new UserError(
    `${fileName}: the model needs ${inputName}, which lissom/runtime cannot compute. Use \`lissom predict\`.`,
  );
}

/** Returns `poseModel` for a keypoint model, after checking that it has the joints. Other models ignore it. */
function toPoseSource({ input }: ActionCard, poseModel: unknown, fileName: string): PoseSource | undefined {
  if (input.stream !== "keypoints") return undefined;
  if (!(poseModel instanceof PoseModel)) {
    throw new UserError(
      `${fileName}: the model takes the keypoints of ${input.poseModel.source}. Load that with loadModel, and pass the result as the option poseModel.`,
    );
  }
  assertSkeletonMatches(input, poseModel.card, "poseModel");
  return poseModel;
}

function createTaskModel<Image>(
  exported: ExportedModel,
  platform: Platform<Image>,
  fileName: string,
  poseModel: LoadOptions["poseModel"],
): Models<Image>[TaskName] {
  const { card } = exported;
  switch (card.task) {
    case "pose":
      return new PoseModel({ ...exported, card }, platform);
    case "gait":
      if (card.input.modality !== "silhouette") throw createUnsupportedInputError(fileName, "skeleton maps");
      return new GaitModel({ ...exported, card }, platform);
    case "action":
      if (card.input.stream === "flow") throw createUnsupportedInputError(fileName, "optical flow");
      return new ActionModel({ ...exported, card }, platform, toPoseSource(card, poseModel, fileName));
  }
}

/** Creates one sample of zeros. The only dynamic axes of an exported model are the batch and a clip's frames. */
function createBlankInput({ card, input: { dtype, shape: symbolicShape } }: ExportedModel): NdArray {
  const frameCount = getInputSpec(card).frameCount ?? 1;
  const shape = symbolicShape.map((size, axis) => {
    if (typeof size === "number") return size;
    return axis === 0 ? 1 : frameCount;
  });
  return { dtype, shape, data: new TYPED_ARRAY_BY_DTYPE[dtype](countElements(shape)) };
}

async function warmUpIfRequested({ warmUp, onProgress }: WarmUpOptions, infer: () => Promise<unknown>): Promise<void> {
  if (!warmUp) return;
  onProgress?.({ stage: "warmUp" });
  await infer();
}

function createModelLoader<Image>(platform: Platform<Image>): Loaders<Image>["loadModel"] {
  return async <Task extends TaskName>(
    source: FileSource,
    { task, poseModel, ...options }: LoadOptions<Task> = {},
  ): Promise<Models<Image>[Task]> => {
    const fileName = getSourceName(source);
    const exported = await platform.openExportedModel(source, options);
    try {
      if (task !== undefined && exported.card.task !== task) {
        throw new UserError(`${fileName}: the model's task is "${exported.card.task}", but "${task}" is expected.`);
      }
      const model = createTaskModel(exported, platform, fileName, poseModel) as Models<Image>[Task];
      await warmUpIfRequested(options, () => exported.run(createBlankInput(exported)));
      return model;
    } catch (error) {
      await exported.dispose();
      throw error;
    }
  };
}

/** `wrapModel` converts a session to the detector or segmenter function. */
function createThirdPartyLoader<Model extends Detector | Segmenter>(
  openSession: Platform<unknown>["openSession"],
  wrapModel: (model: ThirdPartyModel) => Model | Promise<Model>,
): ThirdPartyLoader<Model> {
  return async (source, options = {}) => {
    const session = await openSession(source, options);
    try {
      const model = await wrapModel(session);
      await warmUpIfRequested(options, () => model(BLANK_IMAGE));
      return Object.assign(model, { dispose: session.dispose });
    } catch (error) {
      await session.dispose();
      throw error;
    }
  };
}

export function createLoaders<Image>(platform: Platform<Image>): Loaders<Image> {
  return {
    loadModel: createModelLoader(platform),
    loadDetector: createThirdPartyLoader(platform.openSession, createDetector),
    loadSegmenter: createThirdPartyLoader(platform.openSession, createHumanSegmenter),
  };
}

/** Creates the public `decodeVideo` from a platform's. */
export function createVideoDecoder(
  decodeVideo: Platform<unknown>["decodeVideo"],
): (video: FileSource, options?: DecodeVideoOptions) => AsyncGenerator<TimedImage<RawImage>> {
  return async function* (video, { frameRate = 30, onProgress, signal } = {}) {
    if (!(frameRate > 0 && frameRate < Infinity)) {
      throw new UserError(`frameRate must be a finite number greater than 0, but is ${frameRate}.`);
    }
    let frameIndex = 0;
    for await (const image of iterateUntilAborted(signal, decodeVideo(video, { frameRate, onProgress }))) {
      yield { image, seconds: frameIndex++ / frameRate };
    }
  };
}
