import { beforeEach, expect, test, vi } from "vitest";
import { UserError } from "../../../src/core/errors.js";
import { fetchFromHub } from "../../../src/platform/hub.js";
import { applyPoseDefaults } from "../../../src/tasks/pose/defaults.js";

vi.mock("../../../src/platform/hub.js");
beforeEach(() => void fetchFromHub.mockReset().mockResolvedValue("model.safetensors"));

const resolveRecipe = (recipe, context) =>
  applyPoseDefaults(recipe, 100, { teachers: [], device: "cpu", notify: () => {}, ...context });

test("applyPoseDefaults initializes the default model from ImageNet", async () => {
  expect(await resolveRecipe({})).toMatchObject({ model: "mobilenetv2", init: "hf:timm/mobilenetv2_100.ra_in1k" });
});

test("applyPoseDefaults throws if the ImageNet weights cannot be downloaded", async () => {
  fetchFromHub.mockRejectedValue(new UserError("It cannot be downloaded."));
  await expect(resolveRecipe({})).rejects.toThrow(/It cannot be downloaded.*--init.*--model mobilenetv2/s);
});

test.each([{ model: "mobilenetv2" }, { model: "hourglass-2x64" }, { init: "backbone.pth" }])(
  "applyPoseDefaults downloads nothing for %j",
  async (recipe) => {
    expect((await resolveRecipe(recipe)).init).toBe(recipe.init);
    expect(fetchFromHub).not.toHaveBeenCalled();
  },
);

test("applyPoseDefaults on a GPU uses size 160 for the default model, and 256 for others", async () => {
  const resolveWidth = async (recipe) => (await resolveRecipe(recipe, { device: "cuda:0" })).size.width;
  expect([await resolveWidth({}), await resolveWidth({ model: "hourglass-8x256" })]).toEqual([160, 256]);
});
