import { createEnginePredictor } from "../../../backend/predictor.js";
import type { ActionCard } from "../../../core/card.js";
import type { Pixels } from "../../../core/image.js";
import { listImages, readImage } from "../../../media/images.js";
import { renderCaptionedImage } from "../../../report/contact-sheet.js";
import { selectEvenlySpaced } from "../../../train/report-figures.js";
import { DEMO_SAMPLE_COUNT, type DemoScript } from "../../spec.js";
import type { ActionSample } from "../datasets/dataset.js";
import { predictActions } from "../predict.js";
import { selectEvalSplit } from "../splits.js";
import { writeSyntheticActionDataset } from "./synthetic.js";

async function readFirstFrame({ path }: ActionSample): Promise<Pixels> {
  const [framePath] = await listImages(path);
  return readImage(framePath);
}

export const ACTION_DEMO: DemoScript<ActionCard> = {
  sharedConfig: { size: 48, frames: 8, stride: 2, batch: 16, validateEvery: 300, holdOut: 0 },
  teacherConfig: { model: "i3d-w16", steps: 300 },
  studentConfig: { model: "top-i3d-w8", steps: 300, loss: { alpha: 4, beta: 2 } },
  saw: { teacher: "labelled clips", control: "the same clips", student: "the same clips, and the teacher's outputs" },
  writeDataset: (directory) =>
    writeSyntheticActionDataset(directory, { train: 180, validation: 0, test: 120 }, { size: 56 }),

  async visualizePredictions(models, directory, context) {
    const testSplit = await selectEvalSplit({ data: [directory] }, undefined, () => {});
    const samples = selectEvenlySpaced(testSplit.samples, DEMO_SAMPLE_COUNT);
    const frames = await Promise.all(samples.map(readFirstFrame));
    const paths = samples.map(({ path }) => path);
    const label = "Ground truth. Below, each model's prediction: blue if correct, orange if incorrect";
    const groundTruthImages = samples.map((sample, index) =>
      renderCaptionedImage(frames[index], sample.label, "neutral"),
    );
    const rows = [{ label, images: await Promise.all(groundTruthImages) }];
    for (const model of models) {
      using predictor = createEnginePredictor(model, context.hardware);
      const members = [{ ...predictor, path: model.label }];
      const predictions = await predictActions({ members }, paths, context);
      const images = predictions.map(({ classes: [{ name }] }, index) =>
        renderCaptionedImage(frames[index], name, name === samples[index].label ? "correct" : "incorrect"),
      );
      rows.push({ label: model.label, images: await Promise.all(images) });
    }
    return rows;
  },
};
