import { normalizePixels } from "../../backend/predictor.js";
import type { ActionCard } from "../../core/card.js";
import type { Int8Check } from "../../distill/int8-teacher.js";
import { isCorrect } from "../../distill/losses/reductions.js";
import { createClassOrderAlignment, type TeacherAdapter } from "../../distill/teacher.js";
import { concat, full } from "../../torch/functional.js";
import type { Device } from "../../torch/tensor.js";
import { findTeacherClassIndices } from "./datasets/class-names.js";
import { getClipsKey, getTeacherView } from "./transforms.js";

/** Selects the teacher's clips from a batch and reorders its logits to the student's classes. Features are unchanged. */
export function createActionAdapter(teacher: ActionCard, student: ActionCard, device: Device): TeacherAdapter {
  const clipsKey = getClipsKey(getTeacherView(teacher.input, student.input), student.input);
  return {
    getPixels: (batch) => batch[clipsKey],
    getInput: (batch) => normalizePixels(batch[clipsKey], teacher.input),
    ...createClassOrderAlignment(findTeacherClassIndices(teacher, student), ["logits", "stepLogits"], device),
  };
}

/** Creates the check of an int8 teacher's top-1 accuracy. An unlabelled clip's target is the float teacher's top class. */
export function createActionInt8Checks(): Int8Check[] {
  return [
    {
      name: "Top-1 drop",
      limit: 0.5,
      measure(referenceOutputs, quantizedOutputs, { labels }, labelledCount) {
        const pseudoLabels = referenceOutputs.logits.argmax(1).slice(0, labelledCount);
        const targets = concat([labels.slice(0, 0, labelledCount), pseudoLabels]);
        const referenceHits = isCorrect(referenceOutputs.logits, targets).to("float32");
        const quantizedHits = isCorrect(quantizedOutputs.logits, targets).to("float32");
        return { degradation: referenceHits.sub(quantizedHits), mask: full(labels.shape, 1) };
      },
    },
  ];
}
