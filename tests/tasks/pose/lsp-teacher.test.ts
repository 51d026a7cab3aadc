import { join } from "node:path";
import { expect, test } from "vitest";
import { importModel } from "../../../dist/api/index.js";
import { withPredictor } from "../../../dist/backend/predictor.js";
import { openModel } from "../../../dist/tasks/model-loading.js";
import { openPoseDataset } from "../../../dist/tasks/pose/datasets/open.js";
import { evaluateSplit } from "../../../dist/tasks/pose/evaluate.js";
import { CropLoader } from "../../../dist/tasks/pose/loader.js";
import { selectHardware } from "../../../dist/torch/device.js";
import { fingerprint } from "../../../src/formats/fingerprint.js";
import { getSharedPath, hasSharedData } from "../../support/shared.js";
import { createTempDirectory } from "../../support/temp-directory.js";

/** Returns the PCK of the imported hourglass on every `imageStride`th test image, without and with the flip test. */
async function computeTeacherPcks(imageStride) {
  const out = join(createTempDirectory(), "model.safetensors");
  const importOptions = { size: 128, channels: "rgb", skeleton: "lsp", out };
  await importModel("pose", getSharedPath("data/pose/lsp-hourglass-4x128.pth"), importOptions);
  const { skeleton, splits } = await openPoseDataset(getSharedPath("data/pose/lsp"));
  const split = (await splits.test()).select((image) => Number(/(\d+)\.jpg$/.exec(image)[1]) % imageStride === 0);
  const hardware = selectHardware({ device: "auto", precision: "float32" });
  await using loader = new CropLoader(hardware.device, false);
  return await withPredictor(await openModel(out), hardware, async (predictor) => {
    // Outputs are cached, because the flip test repeats the unflipped pass.
    const outputCache = new Map();
    const run = (pixels) => outputCache.getOrInsertComputed(fingerprint([pixels.data]), () => predictor.run(pixels));
    const computePck = async (flip) => {
      const context = { hardware, loader, flip, notify: () => {} };
      return (await evaluateSplit({ ...predictor, run }, { name: "test", split, skeleton }, context)).metrics.pck;
    };
    return [await computePck(false), await computePck(true)];
  });
}

// The expected values are those of commit 48216e9, which passes the next test. One joint is 0.057 points.
test.skipIf(!hasSharedData)("an imported LSP hourglass keeps its PCK on an eighth of the test split", async () => {
  const [pck, flipPck] = await computeTeacherPcks(8);
  expect(Math.abs(pck - 77.03)).toBeLessThan(0.12);
  expect(Math.abs(flipPck - 79.83)).toBeLessThan(0.12);
});

test.runIf(hasSharedData && process.env.LISSOM_SLOW_TESTS)(
  "it reproduces PyTorch's PCK on the whole split",
  async () => {
    const [pck, flipPck] = await computeTeacherPcks(1);
    expect(Math.abs(pck - 77.8)).toBeLessThan(0.5);
    expect(Math.abs(flipPck - 79.2)).toBeLessThan(0.5);
  },
);
