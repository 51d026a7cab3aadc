import { createEnginePredictor } from "../../../backend/predictor.js";
import type { GaitCard } from "../../../core/card.js";
import type { Pixels } from "../../../core/image.js";
import { listImages, readImage } from "../../../media/images.js";
import type { Model } from "../../../models/model-file.js";
import { tintSilhouette } from "../../../report/contact-sheet.js";
import { computeMeanPartDistance } from "../../../runtime/gait/gallery.js";
import type { InferenceContext } from "../../../train/task.js";
import { DEMO_SAMPLE_COUNT, type DemoScript } from "../../spec.js";
import type { GaitSequence } from "../datasets/dataset.js";
import { predictEmbeddings } from "../predict/embed.js";
import { PAPER_LOSS } from "../recipes.js";
import { selectEvalSplit } from "../splits.js";
import { writeSyntheticGaitDataset } from "./synthetic.js";

async function renderFirstFrame({ path }: GaitSequence, tint: Parameters<typeof tintSilhouette>[1]): Promise<Pixels> {
  const [framePath] = await listImages(path);
  return tintSilhouette(await readImage(framePath), tint);
}

/** Returns the nearest sequence of `gallery` for each of `probes`. */
async function findNearestSequences(
  model: Model<GaitCard>,
  probes: GaitSequence[],
  gallery: GaitSequence[],
  context: InferenceContext,
): Promise<GaitSequence[]> {
  const paths = [...gallery, ...probes].map(({ path }) => path);
  using predictor = createEnginePredictor(model, context.hardware);
  const { embeddings, partCount } = await predictEmbeddings(predictor, paths, context);
  const galleryEmbeddings = embeddings.slice(0, gallery.length);
  return embeddings.slice(gallery.length).map((probeEmbedding) => {
    const distances = galleryEmbeddings.map((embedding) =>
      computeMeanPartDistance(probeEmbedding, embedding, partCount),
    );
    return gallery[distances.indexOf(Math.min(...distances))];
  });
}

export const GAIT_DEMO: DemoScript<GaitCard> = {
  sharedConfig: { batch: 32, frames: 3, teacherFrames: 0, loss: PAPER_LOSS, validateEvery: 300, holdOut: 0 },
  teacherConfig: { model: "gaitbase-w16", steps: 300 },
  studentConfig: { model: "gaitbase-w2", steps: 300 },
  saw: {
    teacher: "labelled sequences",
    control: "the same sequences",
    student: "the same sequences, and the teacher's outputs",
  },
  writeDataset: (directory) =>
    writeSyntheticGaitDataset(directory, {
      subjectCount: 60,
      views: [30, 60, 90],
      sequencesPerView: 2,
      frameCount: 16,
    }),

  async visualizePredictions(models, directory, context) {
    const { sequences } = await selectEvalSplit({ data: [directory] }, models[0].card, () => {});
    // The probes differ from the gallery in both view and condition.
    const [{ view: probeView, condition: galleryCondition }, { view: galleryView }] = sequences;
    const gallery = sequences.filter(({ view, condition }) => view === galleryView && condition === galleryCondition);
    const probes = sequences
      .filter(({ view, condition }) => view === probeView && condition !== galleryCondition)
      .slice(0, DEMO_SAMPLE_COUNT);

    const label = "Probes. Below, the nearest match from another view: blue if correct, orange if incorrect";
    const rows = [{ label, images: await Promise.all(probes.map((probe) => renderFirstFrame(probe, "neutral"))) }];
    for (const model of models) {
      const matches = await findNearestSequences(model, probes, gallery, context);
      const images = matches.map((match, index) =>
        renderFirstFrame(match, match.person === probes[index].person ? "correct" : "incorrect"),
      );
      rows.push({ label: model.label, images: await Promise.all(images) });
    }
    return rows;
  },
};
