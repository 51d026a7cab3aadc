import { join } from "node:path";
import { createEnginePredictor } from "../../../backend/predictor.js";
import type { PoseCard } from "../../../core/card.js";
import { clamp, range } from "../../../core/math.js";
import { readImage } from "../../../media/images.js";
import type { ContactSheetRow } from "../../../report/contact-sheet.js";
import { drawPoses } from "../../../report/overlays.js";
import { DEMO_SAMPLE_COUNT, type DemoScript } from "../../spec.js";
import { predictImagePoses } from "../predict/estimate.js";
import { writeSyntheticPoseDataset } from "./synthetic.js";

/** The student has few labelled images, since with many it is nearly perfect without a teacher and cannot gain. */
const STUDENT_IMAGE_COUNT = 8;
const MAX_IMAGE_COUNT = 500;
const MAX_TEST_IMAGE_COUNT = 200;
const BATCH_SIZE = 8;
const DEFAULT_STEP_COUNT = 500;

/** Creates the demo for runs of `steps`. A short one renders only as many images as its teacher can train on. */
export function createPoseDemo(steps = DEFAULT_STEP_COUNT): DemoScript<PoseCard> {
  const imageCount = clamp(steps * BATCH_SIZE, 2 * STUDENT_IMAGE_COUNT, MAX_IMAGE_COUNT);
  return {
    sharedConfig: { size: 128, batch: BATCH_SIZE, holdOut: 0, optimizer: { lr: 4e-3 } },
    teacherConfig: { model: "hourglass-2x64", steps },
    studentConfig: { model: "hourglass-1x16", steps },
    saw: {
      teacher: `${imageCount} labelled images`,
      control: `${STUDENT_IMAGE_COUNT} of those`,
      student: `the same ${STUDENT_IMAGE_COUNT}, and the teacher's outputs on them and on ${imageCount} new, unlabelled images`,
    },

    async writeDataset(directory) {
      const writeSubset = (name: string, train: number, test: number, seed?: number) =>
        writeSyntheticPoseDataset(join(directory, name), { train, validation: 0, test }, seed);
      await writeSubset("few", STUDENT_IMAGE_COUNT, Math.min(imageCount, MAX_TEST_IMAGE_COUNT));
      await writeSubset("more", imageCount - STUDENT_IMAGE_COUNT, 0, 1);
      await writeSubset("unlabelled", imageCount, 0, 2);
    },

    getDataConfigs: (directory) => ({
      teacher: { data: [join(directory, "few"), join(directory, "more")] },
      student: { data: join(directory, "few"), unlabelled: join(directory, "unlabelled/images"), detector: "none" },
    }),

    async visualizePredictions(models, directory, context) {
      const paths = range(DEMO_SAMPLE_COUNT).map((index) => join(directory, `few/images/test/${index + 1}.jpg`));
      const images = await Promise.all(paths.map(readImage));
      const rows: ContactSheetRow[] = [];
      for (const model of models) {
        using predictor = createEnginePredictor(model, context.hardware);
        const poses = await predictImagePoses(predictor, paths, { ...context, flip: true });
        const overlays = poses.map(({ keypoints }, index) =>
          drawPoses(images[index], [keypoints], model.card.skeleton, 0),
        );
        rows.push({ label: model.label, images: await Promise.all(overlays) });
      }
      return rows;
    },
  };
}
