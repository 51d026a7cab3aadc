import type { GaitCard } from "../../core/card.js";
import type { Size } from "../../core/geometry.js";
import type { Int8Check } from "../../distill/int8-teacher.js";
import { createClassOrderAlignment, type TeacherAdapter } from "../../distill/teacher.js";
import { arange, full, where } from "../../torch/functional.js";
import * as F from "../../torch/nn-functional.js";
import { getProcessGroup } from "../../torch/process-group.js";
import type { Device, Tensor } from "../../torch/tensor.js";
import { findTeacherClassIndices } from "./defaults.js";
import { computeEqualityMask, computePairwiseDistances } from "./losses.js";

/** Selects the channels of uint8 `frames` [B, T, H, W, C] that a model uses. The silhouette is the last channel. */
function selectInputChannels(frames: Tensor, { modality }: GaitCard["input"]): Tensor {
  return modality === "silhouette" ? frames.slice(4, -1) : frames;
}

/** Converts uint8 `frames` [B, T, H, W, C] to a model's input: float32 [B, C, T, H, W] in [0, 1]. */
export function preprocessClips(frames: Tensor, input: GaitCard["input"]): Tensor {
  return selectInputChannels(frames, input).permute(0, 4, 1, 2, 3).to("float32").div(255);
}

/** Resizes uint8 `frames` [B, T, H, W, C] bilinearly, unless they already have the size. */
function resizeFrames(frames: Tensor, { width, height }: Size): Tensor {
  const [batchSize, frameCount, ...frameShape] = frames.shape;
  if (frameShape[0] === height) return frames;
  const images = frames
    .reshape(-1, ...frameShape)
    .moveAxis(3, 1)
    .to("float32");
  const resized = F.interpolate(images, [height, width], { mode: "bilinear" }).round().to("uint8");
  return resized.moveAxis(1, 3).reshape(batchSize, frameCount, height, width, -1);
}

/** Converts the student's clips to the teacher's size and channels, and the teacher's logits to the student's class order. */
export function createGaitAdapter(teacher: GaitCard, student: GaitCard, device: Device): TeacherAdapter {
  return {
    getPixels: (batch) => selectInputChannels(resizeFrames(batch.frames, teacher.input), teacher.input),
    getInput: (batch) => preprocessClips(resizeFrames(batch.frames, teacher.input), teacher.input),
    ...createClassOrderAlignment(findTeacherClassIndices(teacher, student), ["logits"], device),
  };
}

/** Creates the checks that compare an int8 teacher's outputs with the float teacher's. */
export function createGaitInt8Checks(): Int8Check[] {
  return [
    {
      name: "Rank-1 drop",
      limit: 0.5,
      // Each labelled sequence is a probe, and the other labelled sequences of the batch are its gallery.
      measure(referenceOutputs, quantizedOutputs, batch, labelledCount) {
        const gatherLabelled = (values: Tensor): Tensor =>
          getProcessGroup().allGather(values.slice(0, 0, labelledCount));
        const labels = gatherLabelled(batch.labels);
        const isDiagonal = computeEqualityMask(arange(labels.shape[0]));
        const [referenceHits, quantizedHits] = [referenceOutputs, quantizedOutputs].map(({ embeddings }) => {
          const distances = computePairwiseDistances(gatherLabelled(embeddings)).mean(0);
          const nearestIndices = where(isDiagonal, Number.POSITIVE_INFINITY, distances).argmin(1);
          return labels.indexSelect(0, nearestIndices).eq(labels).to("float32");
        });
        return { degradation: referenceHits.sub(quantizedHits), mask: computeEqualityMask(labels).sum(1).gt(1) };
      },
    },
    {
      // The boundary loss uses only the signs of the teacher's embeddings.
      name: "sign flip rate",
      limit: 2,
      measure: (referenceOutputs, quantizedOutputs) => ({
        degradation: referenceOutputs.embeddings.gt(0).ne(quantizedOutputs.embeddings.gt(0)),
        mask: full(referenceOutputs.embeddings.shape, 1),
      }),
    },
  ];
}
