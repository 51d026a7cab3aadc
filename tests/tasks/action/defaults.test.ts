import { expect, test, vi } from "vitest";
import { applyActionDefaults } from "../../../src/tasks/action/defaults.js";
import { resolveRecipe } from "../../../src/tasks/recipe-resolution.js";

async function resolveMirrorChance(classes, overrides = {}, preset = undefined) {
  const notify = vi.fn();
  const recipe = await resolveRecipe("action", preset, overrides);
  const [{ augment }] = applyActionDefaults(recipe, 100, classes, { teachers: [], device: "cpu", notify });
  return { mirrorChance: augment.mirrorChance, notes: notify.mock.calls.map(([{ text }]) => text) };
}

test.each(["swipe left", "SwipeRight", "turnleft", "kick_L", "Counterclockwise", "giro_izquierda", "向左"])(
  "applyActionDefaults disables flips for the class %s",
  async (name) =>
    expect(await resolveMirrorChance(["jump", name])).toEqual({
      mirrorChance: 0,
      notes: [expect.stringContaining(`would change the class of ${name}.`)],
    }),
);

test("applyActionDefaults disables flips for numbered classes", async () => {
  expect((await resolveMirrorChance(["A001", "A002"])).mirrorChance).toBe(0);
});

test("applyActionDefaults enables flips for classes that name no side", async () => {
  const classes = ["upright row", "blinking", "wrestling", "BrushingTeeth"];
  expect(await resolveMirrorChance(classes)).toEqual({ mirrorChance: 0.5, notes: [] });
});

test("applyActionDefaults keeps the mirrorChance of the user and of a paper recipe", async () => {
  const classes = ["left", "right"];
  expect(await resolveMirrorChance(classes, { augment: { mirrorChance: 0.3 } })).toEqual({
    mirrorChance: 0.3,
    notes: [],
  });
  expect((await resolveMirrorChance(classes, {}, "hmdb51")).mirrorChance).toBe(0.5);
});
