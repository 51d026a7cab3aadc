import { realpathSync } from "node:fs";
import { join } from "node:path";
import { uniqBy } from "es-toolkit";
import { formatTruncatedList, UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { mean } from "../core/math.js";
import { createPoseEstimator } from "../runtime/pose/estimator.js";
import { findJointIndices, makeSkeleton, type Skeleton } from "../runtime/pose/skeleton.js";
import { DEFAULT_DETECTOR, openDetector } from "../tasks/pose/predict/boxes.js";
import { listPredictionInputs } from "../tasks/pose/predict/inputs.js";
import { assertFilesWritable } from "../tasks/pose/predict/outputs.js";
import { collectCandidates, planSampling } from "../tasks/pose/prelabel/candidates.js";
import { createFileNames } from "../tasks/pose/prelabel/file-names.js";
import { assertOutputDirectoryEmpty, PRELABEL_PATHS, writePrelabelledDataset } from "../tasks/pose/prelabel/output.js";
import { selectDiverseUncertain } from "../tasks/pose/prelabel/selection.js";
import { loadPredictor, type PredictorRequest } from "../tasks/predictor-loading.js";

interface PrelabelRequest extends PredictorRequest {
  readonly inputs: readonly string[];
  readonly out: string;
  readonly count: number;
  readonly detector?: string;
  readonly addJoints: readonly string[];
}

interface PrelabelledImage {
  /** The path of the written image. */
  readonly image: string;
  /** The image or video that it was taken from. */
  readonly input: string;
  /** For a video: the zero-based frame index, and the presentation timestamp in seconds. */
  readonly frame?: number;
  readonly time?: number;
  readonly personCount: number;
  /** 1 − the mean keypoint score. */
  readonly uncertainty: number;
}

export interface PrelabelResult {
  /** The dataset directory, which `--data` accepts. */
  readonly out: string;
  /** The paths of the COCO keypoints file, and of the label specification for CVAT. */
  readonly annotations: string;
  readonly cvatLabels: string;
  readonly images: readonly PrelabelledImage[];
  /** The number of frames that the images were selected from, and their mean uncertainty. */
  readonly candidateCount: number;
  readonly candidateUncertainty: number;
}

function appendJoints({ joints, limbs }: Skeleton, { model, addJoints }: PrelabelRequest): Skeleton {
  const existingJoints = addJoints.filter((name) => findJointIndices([name], joints)[0] >= 0);
  if (existingJoints.length > 0) {
    throw new UserError(`${model} already has ${formatTruncatedList(existingJoints)}. Remove it from --add-joints.`);
  }
  return makeSkeleton({ joints: [...joints, ...addJoints], limbs }, "--add-joints");
}

export async function runPrelabelJob(request: PrelabelRequest, notify: JobEventListener): Promise<PrelabelResult> {
  const { model, inputs, out, count, detector: detectorName = DEFAULT_DETECTOR } = request;
  const annotations = join(out, PRELABEL_PATHS.annotations);
  await assertOutputDirectoryEmpty(out);
  await assertFilesWritable([annotations]);
  const { predictor } = await loadPredictor(request, notify);
  const { card } = predictor;
  if (card.task !== "pose")
    throw new UserError(`${model} is a ${card.task} model, but prelabel requires a pose model.`);
  const skeleton = appendJoints(card.skeleton, request);
  const listedPaths = (await Promise.all(inputs.map((input) => listPredictionInputs(input, notify)))).flat();
  const paths = uniqBy(listedPaths, (path) => realpathSync(path));
  const plan = await planSampling(paths, count, notify);
  const detector = detectorName === "none" ? undefined : await openDetector(detectorName, notify);

  const estimator = createPoseEstimator({ ...predictor, card }, true);
  const candidates = await collectCandidates(plan, estimator, detector, notify);
  if (candidates.length === 0) {
    const hint = detector ? "Pass --detector none if the subject is not a person" : "Pass a person --detector";
    throw new UserError(`${formatTruncatedList(inputs, 3)}: no person was found. ${hint}, or pass other inputs.`);
  }
  const frames = selectDiverseUncertain(candidates, count);
  if (frames.length < count) {
    notify(createNoteEvent(`--count is ${count}, but only ${frames.length} distinct frames have a person.`));
  }
  const fileNames = createFileNames(frames);
  await writePrelabelledDataset(out, { frames, fileNames, skeleton, frameStep: plan.frameStep }, notify);
  return {
    out,
    annotations,
    cvatLabels: join(out, PRELABEL_PATHS.cvatLabels),
    images: frames.map(({ input, frame, time, people, uncertainty }, index) => {
      const image = join(out, PRELABEL_PATHS.images, fileNames[index]);
      return { image, input, frame, time, personCount: people.length, uncertainty };
    }),
    candidateCount: candidates.length,
    candidateUncertainty: mean(candidates.map(({ uncertainty }) => uncertainty)),
  };
}
