import { basename } from "node:path";
import { createEnginePredictor } from "../../backend/predictor.js";
import type { GaitCard } from "../../core/card.js";
import { createNoteEvent } from "../../core/events.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { fingerprintModel } from "../../models/model-file.js";
import {
  type DataContext,
  type DataModule,
  type EvalSplits,
  getEvalHardware,
  listSourceModels,
  openDataModule,
} from "../../train/data-module.js";
import type { GaitSequence, Partition } from "./datasets/dataset.js";
import { formatPartitionJson } from "./datasets/partition.js";
import { applyGaitDefaults, createGaitCard, resolveLoaderModality, resolveStudentModality } from "./defaults.js";
import { evaluateSplit } from "./evaluate.js";
import { createBalancedBatchSampler, loadAugmentedBatch, SequenceLoader } from "./loader.js";
import { computeRetrievalMetrics, scoreRetrieval } from "./metrics/retrieval.js";
import { calibrateThreshold } from "./metrics/threshold.js";
import { embedSplit } from "./predict/embed.js";
import type { GaitRecipe } from "./recipes.js";
import {
  createEvalSplits,
  type GaitEvalSplit,
  listTrainedSubjects,
  warnIfNotBenchmark,
  warnIfSubjectsOverlap,
} from "./splits.js";
import { indexGaitDataset, validateGaitDataset } from "./validation.js";

/** Lists the subjects for the student's card. `earlier` has those that only its initial model was trained on. */
function collectSeenSubjects({ train, validation }: Partition, initCard: GaitCard | undefined): GaitCard["people"] {
  const trainingSubjects = new Set(train);
  const earlier = listTrainedSubjects(initCard?.people).filter((subject) => !trainingSubjects.has(subject));
  return earlier.length > 0 ? { train, validation, earlier } : { train, validation };
}

/** Runs the protocol on constant embeddings, so that a split without valid probes fails before training. */
function assertSplitsScorable({ validation, test }: EvalSplits<GaitEvalSplit>): void {
  for (const split of validation ? [validation, test] : [test]) {
    const embeddedSequences = split.sequences.map((sequence) => ({ ...sequence, embedding: new Float32Array(1) }));
    computeRetrievalMetrics(split, embeddedSequences, 1, "cpu");
  }
}

export async function openGaitDataModule(
  inputRecipe: GaitRecipe,
  context: DataContext<GaitCard>,
): Promise<DataModule<GaitRecipe, GaitCard>> {
  const { teachers, init, device, notify } = context;
  const index = await indexGaitDataset(inputRecipe, notify);
  const { layout, partition } = index;
  const indexedSplits = createEvalSplits(partition, index.walks, inputRecipe.protocol);
  assertSplitsScorable(indexedSplits);
  for (const { path, card } of listSourceModels(context)) {
    warnIfSubjectsOverlap(path, card.people, [...partition.validation, ...partition.test], notify);
  }

  const classCount = partition.train.length;
  const classIndices = new Map(partition.train.map((subject, classIndex) => [subject, classIndex]));
  const modality = resolveStudentModality(inputRecipe.model, init?.card);
  const loader = new SequenceLoader(device, resolveLoaderModality(modality, teachers), true);
  // With `bank`, the cache's capacity is left to the training views. With `teacherFrames: 0`, nothing is cached.
  const cachedTeachers = inputRecipe.teacherFrames && !inputRecipe.bank ? teachers : [];
  const teacherDigests = new Map(
    cachedTeachers.map((teacher) => [teacher.card, fingerprint([device, fingerprintModel(teacher)])]),
  );
  const embedder = { loader, hardware: getEvalHardware(device), teacherDigests };
  const frameCounts = new Map<string, number>();
  const getSampleId = ({ person, path }: GaitSequence): string =>
    `${person}/${basename(path)}/${frameCounts.get(path)}`;

  return openDataModule<GaitRecipe, GaitCard, GaitSequence, GaitEvalSplit>(inputRecipe, context, {
    loader,
    validateDataset: () => validateGaitDataset(index, loader, notify, frameCounts),
    selectEvalSplits({ problems, readableSamples }) {
      if (problems.size === 0) return indexedSplits;
      const evalSequences = [...readableSamples.validation, ...readableSamples.test];
      const readableSplits = createEvalSplits(partition, evalSequences, indexedSplits.test.protocol);
      assertSplitsScorable(readableSplits);
      return readableSplits;
    },
    logSummary(_report, { test }) {
      const counts = `${classCount} people to train on, ${partition.validation.length} to validate on and ${partition.test.length} to test on`;
      notify(createNoteEvent(`${layout}: ${counts}, by the ${test.protocol} protocol.`));
      warnIfNotBenchmark(test, notify);
    },
    createPipeline(trainingSamples, { validation }) {
      const recipe = applyGaitDefaults(inputRecipe, classCount, trainingSamples.length, context);
      const card = {
        ...createGaitCard(recipe.model, classCount, recipe.frames, modality, init?.card.input),
        people: collectSeenSubjects(partition, init?.card),
      };
      const subjectsPerBatch = recipe.batch / recipe.walksEach;
      const getGlobalBatch = createBalancedBatchSampler(
        trainingSamples,
        subjectsPerBatch,
        recipe.walksEach,
        recipe.seed,
      );
      return {
        recipe,
        card,
        validationSamples: validation?.sequences ?? [],
        getSampleId,
        getSamplePath: ({ path }) => path,
        sampleBatch(step, sampleIndices) {
          const globalBatch = getGlobalBatch(step);
          return sampleIndices.map((sampleIndex) => globalBatch[sampleIndex]);
        },
        loadAugmentedBatch(sequences, seedKeys) {
          const samples = sequences.map((sequence) => ({
            ...sequence,
            detail: getSampleId(sequence),
            label: classIndices.get(sequence.person),
          }));
          return loadAugmentedBatch(samples, seedKeys, { recipe, card }, loader, teachers);
        },
        evaluateSplit: (predictor, split, onProgress) =>
          evaluateSplit(predictor, split, { ...embedder, notify: onProgress }),
        extensions: {
          batchGroupSize: recipe.walksEach,
          partition: formatPartitionJson(partition),
          async calibrate(model) {
            if (!validation) return { ...model.card, threshold: undefined };
            using predictor = createEnginePredictor(model, embedder.hardware);
            const { sequences, partCount } = await embedSplit(predictor, validation, embedder);
            const { results } = scoreRetrieval(sequences, { protocol: validation.protocol, partCount });
            return { ...model.card, threshold: calibrateThreshold(results) };
          },
        },
      };
    },
  });
}
