import type { ActionCard } from "../../core/card.js";
import { compareNatural } from "../../core/collections.js";
import type { Scores } from "../../core/metrics.js";
import type { ConfusionMatrix } from "../../core/report-data.js";
import { argsortDescending, softmax } from "../../runtime/action/timeline.js";

/** A model's class scores for one clip, with the clip's ground truth. */
export interface ClipPrediction {
  readonly scores: readonly number[];
  /** The index of the true class in `scores`, or −1 if that class has no score. */
  readonly label: number;
  /** The name of the true class. */
  readonly className: string;
}

function isInTopK(k: number, { scores, label }: ClipPrediction): boolean {
  return !scores.some(Number.isNaN) && argsortDescending(scores).slice(0, k).includes(label);
}

/** Returns the top-k accuracy, in percent. */
export function computeTopKAccuracy(k: number, predictions: readonly ClipPrediction[]): number {
  return (100 * predictions.filter((prediction) => isInTopK(k, prediction)).length) / predictions.length;
}

/** Returns the top-1 and top-5 accuracy, and the top-1 accuracy of each class. */
export function computeAccuracy(predictions: readonly ClipPrediction[]): Scores {
  const byClass = [...Map.groupBy(predictions, ({ className }) => className)].sort(([a], [b]) => compareNatural(a, b));
  return {
    metrics: { top1: computeTopKAccuracy(1, predictions), top5: computeTopKAccuracy(5, predictions) },
    breakdown: Object.fromEntries(
      byClass.map(([className, classPredictions]) => [className, computeTopKAccuracy(1, classPredictions)]),
    ),
  };
}

/** Returns the misclassified `predictions`, most confident first. Their scores must be logits. */
export function listErrors(
  predictions: readonly ClipPrediction[],
): { sampleIndex: number; predictedClass: number; probability: number }[] {
  return predictions
    .map(({ scores }, sampleIndex) => {
      const [predictedClass] = argsortDescending(scores);
      return { sampleIndex, predictedClass, probability: softmax(scores)[predictedClass] };
    })
    .filter(({ sampleIndex, predictedClass }) => predictedClass !== predictions[sampleIndex].label)
    .sort((a, b) => b.probability - a.probability);
}

/** With fewer clips, even their lowest probability would reject more than a tenth of new clips on average. */
export const MIN_CALIBRATION_CLIPS = 9;

/**
 * Returns the top probability below which about `rejectionRate` of the correctly classified clips of new data fall.
 * The k-th lowest of n values exceeds a new one with probability k / (n + 1). Scores must be logits.
 */
export function calibrateThreshold(
  predictions: readonly ClipPrediction[],
  rejectionRate: number,
): ActionCard["threshold"] {
  const getTopProbability = ({ scores }: ClipPrediction): number => Math.max(...softmax(scores));
  const correctPredictions = predictions.filter((prediction) => isInTopK(1, prediction));
  if (correctPredictions.length < MIN_CALIBRATION_CLIPS) return undefined;
  const probabilities = correctPredictions.map(getTopProbability).sort((a, b) => a - b);
  const score = probabilities[Math.max(Math.floor(rejectionRate * (probabilities.length + 1)), 1) - 1];
  const rejectedCount = predictions.filter((prediction) => getTopProbability(prediction) < score).length;
  return { score, falseRejects: (100 * rejectedCount) / predictions.length };
}

const MAX_CONFUSION_CLASSES = 24;

/**
 * Counts clips by true class (row) and predicted class (column). Only the MAX_CONFUSION_CLASSES classes that occur in
 * the most errors have rows. The other classes share the last column.
 */
export function computeConfusionMatrix(
  predictions: readonly ClipPrediction[],
  classes: readonly string[],
): ConfusionMatrix {
  const outcomes = predictions.map(({ label, scores }) => ({ label, predicted: argsortDescending(scores)[0] }));
  const errorCounts = classes.map(() => 0);
  for (const { label, predicted } of outcomes) {
    if (label === predicted) continue;
    errorCounts[label]++;
    errorCounts[predicted]++;
  }
  const rowClasses = argsortDescending(errorCounts)
    .slice(0, MAX_CONFUSION_CLASSES)
    .sort((a, b) => a - b);

  const columns = rowClasses.map((index) => classes[index]);
  let caption = "Clip counts by true class (row) and predicted class (column).";
  if (rowClasses.length < classes.length) {
    columns.push("(other)");
    caption += ` Only the ${rowClasses.length} most confused of the ${classes.length} classes are shown.`;
  }
  const counts = rowClasses.map(() => columns.map(() => 0));
  for (const { label, predicted } of outcomes) {
    const column = rowClasses.includes(predicted) ? rowClasses.indexOf(predicted) : rowClasses.length;
    if (rowClasses.includes(label)) counts[rowClasses.indexOf(label)][column]++;
  }
  return { kind: "matrix", title: "Confusion matrix", caption, columns, counts };
}
