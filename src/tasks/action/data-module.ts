import { basename } from "node:path";
import { withPredictor } from "../../backend/predictor.js";
import type { ActionCard, ClipInput, Predictor } from "../../core/card.js";
import { createNoteEvent } from "../../core/events.js";
import { median } from "../../core/math.js";
import { createShuffledBatchSampler } from "../../data/sampling.js";
import { formatVideoSource } from "../../media/video-source.js";
import type { Model } from "../../models/model-file.js";
import { type DataContext, type DataModule, getEvalHardware, openDataModule } from "../../train/data-module.js";
import { createRunPoseModels, openActionContext } from "./context.js";
import type { ActionEvalSplit, ActionSample } from "./datasets/dataset.js";
import { LazyClipValidator } from "./datasets/unreadable-clips.js";
import { applyActionDefaults } from "./defaults.js";
import { evaluateSplit, predictSplit } from "./evaluate.js";
import { ClipLoader, loadAugmentedBatch } from "./loader.js";
import { calibrateThreshold, MIN_CALIBRATION_CLIPS } from "./metrics.js";
import type { Ensemble } from "./predict.js";
import type { ActionRecipe } from "./recipes.js";
import { createEvalSplit, createNoTrainingClipsError, hasTrainedOnHoldout } from "./splits.js";
import { getBatchViews } from "./transforms.js";
import { indexActionDataset, validateActionDataset } from "./validation.js";

const LAZY_DECODING_NOTE =
  "Clips are decoded when they are first needed. `lissom check` reads them all, and finds duplicates.";

/**
 * `predict` divides a long video into windows of `frames` × `stride` frames. With `sampling: spread`, this sets the
 * stride so that a window has the median length of the training samples.
 */
function applyWindowStride(input: ClipInput, frameCounts: readonly number[]): ClipInput {
  if (input.sampling !== "spread") return input;
  return { ...input, stride: Math.max(Math.round(median(frameCounts) / input.frames), 1) };
}

function toStudentEnsemble(predictor: Predictor<ActionCard>): Ensemble {
  return { members: [{ ...predictor, path: "The student" }] };
}

function describeThreshold(threshold: ActionCard["threshold"], { name }: ActionEvalSplit): string {
  if (!threshold) {
    return `The model has no threshold for unknown actions, which requires ${MIN_CALIBRATION_CLIPS} correctly classified ${name} clips. Add clips, or increase holdOut.`;
  }
  const { score, falseRejects } = threshold;
  return `A window is unknown if its top probability is below ${score.toFixed(2)}, as for ${falseRejects.toFixed(1)}% of the ${name} clips.`;
}

export async function openActionDataModule(
  inputRecipe: ActionRecipe,
  dataContext: DataContext<ActionCard>,
): Promise<DataModule<ActionRecipe, ActionCard>> {
  const { teachers, device, notify } = dataContext;
  await using resources = new AsyncDisposableStack();
  const poseModels = createRunPoseModels(inputRecipe, dataContext);
  const loader = resources.use(new ClipLoader(device, inputRecipe.framePatterns, poseModels));
  const context = await openActionContext(inputRecipe, dataContext, poseModels);
  const index = await indexActionDataset(inputRecipe, loader, context);
  const { layout, classes, holdout, readFirst } = index;
  if (index.train.length === 0) throw createNoTrainingClipsError(inputRecipe);
  const [recipe, input] = applyActionDefaults(
    readFirst ? inputRecipe : { ...inputRecipe, readFirst },
    index.train.length,
    classes,
    context,
  );

  const columns = recipe.columns ?? (recipe.strictAnnotations ? {} : undefined);
  const reading = { columns, split: recipe.split, background: recipe.background, framePatterns: recipe.framePatterns };
  const card: ActionCard = { task: "action", architecture: recipe.model, input, classes, heldOut: holdout, reading };
  const classIndices = new Map(classes.map((name, classIndex) => [name, classIndex]));
  const views = Object.values(getBatchViews(input, teachers));
  const frameCounts = new Map<string, number>();
  const findFrameCount = (sample: ActionSample): number | undefined => frameCounts.get(formatVideoSource(sample));
  // The pose model is part of the data, so a run cannot resume with another one.
  const poseFingerprints = input.stream === "keypoints" ? [input.poseModel.fingerprint] : [];
  const getSampleId = (sample: ActionSample): string =>
    JSON.stringify([basename(sample.path), sample.label, sample.start, findFrameCount(sample), ...poseFingerprints]);

  return openDataModule<ActionRecipe, ActionCard, ActionSample, ActionEvalSplit>(recipe, context, {
    loader: resources.move(),
    validateDataset: () => validateActionDataset(index, loader, { input, views, frameCounts }, notify),
    hasTrainedOnHoldout({ heldOut }) {
      const holdoutSamples = index.validation?.samples ?? [];
      return hasTrainedOnHoldout(holdoutSamples, [...index.train, ...holdoutSamples], heldOut);
    },
    selectEvalSplits({ readableSamples }) {
      const validation = index.validation && createEvalSplit(index.validation.name, readableSamples.validation);
      const test = createEvalSplit("test", readableSamples.test) ?? validation;
      return { validation, test: test ?? { name: "all", samples: readableSamples.train } };
    },
    logSummary({ readableSamples: { train, validation, test } }) {
      const testSummary = test.length > 0 ? `, ${test.length} to test on` : "";
      const counts = `${train.length} clips to train on, ${validation.length} to validate on${testSummary}`;
      notify(createNoteEvent(`${layout}: ${classes.length} classes, ${counts}.`));
      if (!readFirst) notify(createNoteEvent(LAZY_DECODING_NOTE));
    },
    createPipeline(trainingSamples, { validation }) {
      const preloadViews = (sample: ActionSample): Promise<unknown> => loader.preloadViews(sample, views);
      const lazyValidator = readFirst
        ? undefined
        : new LazyClipValidator(trainingSamples, recipe, preloadViews, notify);
      const sampleShuffledBatch = createShuffledBatchSampler(trainingSamples, recipe.batch, recipe.seed);
      const knownFrameCounts = trainingSamples.flatMap((sample) => findFrameCount(sample) ?? []);
      const selectReadable = async (split: ActionEvalSplit): Promise<ActionEvalSplit> =>
        (await lazyValidator?.validateSplit(split)) ?? split;

      async function calibrate(model: Model<ActionCard>): Promise<ActionCard> {
        if (!recipe.rejectionRate || !validation) return model.card;
        const split = await selectReadable(validation);
        const predictions = await withPredictor(model, getEvalHardware(device), (predictor) =>
          predictSplit(toStudentEnsemble(predictor), split, loader),
        );
        const threshold = calibrateThreshold(predictions, recipe.rejectionRate);
        notify(createNoteEvent(describeThreshold(threshold, split)));
        return { ...model.card, threshold };
      }

      return {
        extensions: { calibrate },
        recipe,
        card: { ...card, input: applyWindowStride(input, knownFrameCounts) },
        // With lazy validation, an unreadable validation clip may be removed from its list before the run is resumed.
        validationSamples: lazyValidator ? [] : (validation?.samples ?? []),
        getSampleId,
        getSamplePath: ({ path }) => path,
        sampleBatch(step, sampleIndices) {
          const samples = sampleShuffledBatch(step, sampleIndices);
          if (!lazyValidator) return samples;
          return Promise.all(
            samples.map((sample, position) =>
              lazyValidator.resolveReadableSample(sample, step, sampleIndices[position]),
            ),
          );
        },
        loadAugmentedBatch(samples, seedKeys) {
          const clips = samples.map((sample) => ({
            ...sample,
            detail: getSampleId(sample),
            label: classIndices.get(sample.label),
          }));
          return loadAugmentedBatch(clips, seedKeys, { recipe, card }, teachers, loader);
        },
        async evaluateSplit(predictor, split, onProgress) {
          return evaluateSplit(toStudentEnsemble(predictor), await selectReadable(split), loader, onProgress);
        },
      };
    },
  });
}
