import { basename } from "node:path";
import type { ActionCard } from "../../core/card.js";
import { range } from "../../core/math.js";
import { createPseudoLabels } from "../../distill/pseudo-labels.js";
import { getClipSpan } from "../../runtime/action/clips.js";
import { argsortDescending } from "../../runtime/action/timeline.js";
import type { DataContext } from "../../train/data-module.js";
import {
  computeAgreementPercent,
  type StudentDefinition,
  type UnlabelledDataset,
  type UnlabelledSample,
  type UnlabelledSupport,
} from "../../train/unlabelled.js";
import { createRunPoseModels, openActionContext } from "./context.js";
import { resolveClassIndices } from "./datasets/class-names.js";
import { listVideoSources } from "./datasets/decoding.js";
import { filterUnreadableClips } from "./datasets/unreadable-clips.js";
import { ACTION_DEFAULTS, applyActionDefaults } from "./defaults.js";
import { ClipLoader, loadAugmentedBatch } from "./loader.js";
import { classifyClips, reorderLogits } from "./predict.js";
import type { ActionRecipe } from "./recipes.js";
import { getBatchViews, type RelativeRange } from "./transforms.js";

/** A video is divided into samples of about this many clip spans, so that its weight is proportional to its length. */
const CLIPS_PER_SAMPLE = 4;

type UnlabelledSegment = UnlabelledSample & { readonly relativeRange: RelativeRange };

function splitIntoSegments(path: string, frameCount: number, clipSpan: number): Omit<UnlabelledSegment, "identity">[] {
  const segmentCount = Math.max(Math.floor(frameCount / (CLIPS_PER_SAMPLE * clipSpan)), 1);
  return range(segmentCount).map((index) => ({
    path,
    detail: `${basename(path)} ${index} ${frameCount}`,
    group: `${path} ${index}`,
    relativeRange: [index / segmentCount, (index + 1) / segmentCount],
  }));
}

async function openUnlabelledDataset(
  paths: readonly string[],
  student: StudentDefinition<ActionRecipe, ActionCard>,
  context: DataContext<ActionCard>,
): Promise<UnlabelledDataset<UnlabelledSegment, ActionCard, number>> {
  const { teachers, device, notify, unreadableFileHint } = context;
  const { recipe, card } = student;
  for (const teacher of teachers) {
    resolveClassIndices(card.classes, teacher.card.classes, `The teacher ${teacher.path}`);
  }
  const views = Object.values(getBatchViews(card.input, teachers));
  const loader = new ClipLoader(device, recipe.framePatterns, createRunPoseModels(recipe, context));
  const { skipUnreadable } = recipe;
  const readableSources = await filterUnreadableClips(
    { skippableClips: await listVideoSources(paths, notify), skipUnreadable, unreadableFileHint },
    (source) => loader.preloadViews(source, views),
    notify,
  );

  const samples: UnlabelledSegment[] = [];
  for (const { path } of readableSources) {
    const { frameCount } = await loader.preload({ path }, card.input);
    const identity = { sampleHash: await loader.computeHash({ path }, card.input) };
    for (const segment of splitIntoSegments(path, frameCount, getClipSpan(card.input)))
      samples.push({ ...segment, identity });
  }
  return {
    samples,
    loadBatch: (batchSamples, seedKeys) => loadAugmentedBatch(batchSamples, seedKeys, student, teachers, loader),
    async predict(predictor, evalSamples) {
      const classIndices = resolveClassIndices(card.classes, predictor.card.classes, "The model");
      const logitsBySample = await classifyClips(predictor, evalSamples, loader);
      return logitsBySample.map((logits) => argsortDescending(reorderLogits(logits, classIndices))[0]);
    },
    computeAgreement: computeAgreementPercent,
    close: () => loader.close(),
  };
}

/** Distillation on unlabelled videos, with the teachers' predictions as pseudo-labels. */
export const ACTION_UNLABELLED: UnlabelledSupport<ActionRecipe, ActionCard> = {
  async defineStudent(inputRecipe, context) {
    const { classes } = context.teachers[0].card;
    await using poseModels = createRunPoseModels(inputRecipe, context);
    const actionContext = await openActionContext(inputRecipe, context, poseModels);
    const [recipe, input] = applyActionDefaults(inputRecipe, 0, classes, actionContext);
    return { recipe, card: { task: "action", architecture: recipe.model, input, classes } };
  },
  defaultLengths: ACTION_DEFAULTS,
  openDataset: openUnlabelledDataset,
  requiredOutputs: ["logits"],
  createPseudoLabels({ labels }, teacherOutputs, labelledCount) {
    const teacherLogits = teacherOutputs.map(({ logits }) => logits);
    return createPseudoLabels(labels, labelledCount, teacherLogits);
  },
};
