import { basename } from "node:path";
import type { GaitCard } from "../../core/card.js";
import { hasLegacySplits } from "../../data/holdout.js";
import { validateFiles } from "../../data/unreadable-files.js";
import { createPseudoLabels } from "../../distill/pseudo-labels.js";
import { isVideoFile } from "../../media/video-probe.js";
import { type DataContext, getEvalHardware } from "../../train/data-module.js";
import {
  computeAgreementPercent,
  type StudentDefinition,
  type UnlabelledDataset,
  type UnlabelledSample,
  type UnlabelledSupport,
} from "../../train/unlabelled.js";
import {
  applyGaitDefaults,
  createGaitCard,
  GAIT_DEFAULTS,
  resolveLoaderModality,
  resolveStudentModality,
} from "./defaults.js";
import { loadAugmentedBatch, SequenceLoader } from "./loader.js";
import type { SequenceInfo } from "./loader.worker.js";
import { mapProbeDistances } from "./metrics/distances.js";
import { embedSequences, type SequenceEmbeddings } from "./predict/embed.js";
import { createVideoSequenceReader, listInputPaths, listPredictionPaths } from "./predict/inputs.js";
import type { GaitRecipe } from "./recipes.js";

/** Returns the index of each sequence's nearest neighbor, excluding the sequence itself. */
function computeNearestNeighbors({ embeddings, partCount }: SequenceEmbeddings): number[] {
  const sequences = embeddings.map((embedding, index) => ({ embedding, index }));
  return mapProbeDistances({ probes: sequences, gallery: sequences }, { partCount }, ({ index }, distances) => {
    distances[index] = Infinity;
    return distances.indexOf(Math.min(...distances));
  });
}

async function openUnlabelledDataset(
  inputPaths: readonly string[],
  student: StudentDefinition<GaitRecipe, GaitCard>,
  { teachers, device, notify, unreadableFileHint }: DataContext<GaitCard>,
): Promise<UnlabelledDataset<UnlabelledSample, GaitCard, number>> {
  const { segmenter, skipUnreadable } = student.recipe;
  const modality = resolveLoaderModality(student.card.input.modality, teachers);
  // With `splitVersion` 1, a run keeps the samples that it started with, in which thumbnails can form a sequence.
  const paths = hasLegacySplits(student.recipe)
    ? (await Promise.all(inputPaths.map(listInputPaths))).flat()
    : await listPredictionPaths(inputPaths, notify);
  const readVideoSequence = paths.some(isVideoFile)
    ? await createVideoSequenceReader(modality, segmenter, notify)
    : undefined;
  const loader = new SequenceLoader(device, modality, true, readVideoSequence);

  const infoByPath = new Map<string, SequenceInfo>();
  await validateFiles(
    { fileKind: "sequences", trainingFiles: paths, evaluationFiles: [], skipUnreadable, unreadableFileHint },
    async (path) => infoByPath.set(path, await loader.preloadSequence(path)),
    notify,
  );

  const embeddingContext = { loader, hardware: getEvalHardware(device) };
  return {
    samples: paths.flatMap((path) => {
      const info = infoByPath.get(path);
      return info ? { path, group: path, detail: `${basename(path)} ${info.frameCount}`, identity: info.identity } : [];
    }),
    loadBatch: (samples, seedKeys) => loadAugmentedBatch(samples, seedKeys, student, loader, teachers),
    async predict(predictor, samples) {
      const samplePaths = samples.map(({ path }) => path);
      return computeNearestNeighbors(await embedSequences(predictor, samplePaths, embeddingContext));
    },
    // With only two sequences, each is the other's nearest neighbor under every model.
    minEvalSampleCount: 3,
    computeAgreement: computeAgreementPercent,
    close: () => loader.close(),
  };
}

export const GAIT_UNLABELLED: UnlabelledSupport<GaitRecipe, GaitCard> = {
  async defineStudent(inputRecipe, context) {
    const teacherCard = context.teachers[0].card;
    const recipe = applyGaitDefaults(inputRecipe, Number.POSITIVE_INFINITY, 0, context);
    const modality = resolveStudentModality(inputRecipe.model, context.init?.card);
    const classCount = Math.max(teacherCard.classes, 1);
    const card = createGaitCard(recipe.model, classCount, recipe.frames, modality, context.init?.card.input);
    return { recipe, card: { ...card, people: teacherCard.people } };
  },
  defaultLengths: GAIT_DEFAULTS,
  openDataset: openUnlabelledDataset,
  requiredOutputs: [],
  // A teacher's embedding is a valid target for any subject, so only a method that uses logits needs confidences.
  createPseudoLabels({ labels }, teacherOutputs, labelledCount, { recipe, teacherOutputNames }) {
    if (!teacherOutputNames.includes("logits")) return {};
    const scaledLogits = teacherOutputs.map(({ logits }) => logits.mul(recipe.loss.scale));
    return createPseudoLabels(labels, labelledCount, scaledLogits);
  },
};
