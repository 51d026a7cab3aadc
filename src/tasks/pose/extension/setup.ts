import { createEnginePredictor } from "../../../backend/predictor.js";
import type { PoseCard } from "../../../core/card.js";
import { UserError } from "../../../core/errors.js";
import { createNoteEvent } from "../../../core/events.js";
import { CUSTOM_ARCHITECTURE, type NamedModel } from "../../../models/model-file.js";
import { type DataContext, getEvalHardware } from "../../../train/data-module.js";
import type { PoseRecipe } from "../recipes.js";
import type { DatasetAdapter } from "../validation.js";
import { createBoxCompleter } from "./boxes.js";
import { extendSkeleton, getFineTuningSkeleton } from "./skeleton.js";

/** What the initial model determines in a run that extends it, or that fine-tunes an extended model. */
interface Extension extends DatasetAdapter, Disposable {
  readonly recipe?: Partial<PoseRecipe>;
  readonly card: Partial<PoseCard>;
}

function assertRecipeMatchesBase({ model, size }: PoseRecipe, { card, path }: NamedModel<PoseCard>): void {
  const { width, height } = card.input;
  const hasOtherSize = size && (size.width !== width || size.height !== height);
  if (!hasOtherSize && (model ?? card.architecture) === card.architecture) return;
  throw new UserError(
    `Extending ${path} keeps its architecture (${card.architecture}) and input size (${height}x${width}). ` +
      'Remove "model" and "size" from the recipe.',
  );
}

/** All heatmaps are decoded alike, so the added joints' targets have the base model's peak, 1 / 2πσ² if normalized. */
function matchTargetPeak(target: PoseRecipe["target"], peak = 1): PoseRecipe["target"] {
  if (peak === 1) return { ...target, normalized: false };
  return { ...target, normalized: true, sigma: Math.sqrt(1 / (2 * Math.PI * peak)) };
}

/** Returns undefined for a run that neither extends its initial model nor keeps the graph of an extended one. */
export function openExtension(
  recipe: PoseRecipe,
  { init, device, notify }: DataContext<PoseCard>,
): Extension | undefined {
  if (!recipe.extend) {
    const keepsGraph = (recipe.model ?? CUSTOM_ARCHITECTURE) === CUSTOM_ARCHITECTURE;
    if (!init?.card.baseJointCount || !keepsGraph) return undefined;
    return {
      card: { baseJointCount: init.card.baseJointCount },
      resolveSkeleton: ([{ skeleton }]) => getFineTuningSkeleton(init, skeleton),
      [Symbol.dispose]() {},
    };
  }
  if (!init) {
    const cause = recipe.init ? `${recipe.init} is not a lissom pose model` : 'the recipe has no "init"';
    throw new UserError(`There is no model to extend: ${cause}. Pass one from \`lissom train\` or \`lissom import\`.`);
  }
  assertRecipeMatchesBase(recipe, init);
  const { codec, udp, peak, skeleton: baseSkeleton } = init.card;
  const baseJointCount = baseSkeleton.joints.length;
  const predictor = createEnginePredictor(init, getEvalHardware(device));
  return {
    recipe: { target: matchTargetPeak(recipe.target, peak) },
    card: { codec, udp, peak, baseJointCount },
    completeBoxes: createBoxCompleter(predictor, baseJointCount),
    resolveSkeleton(datasets) {
      const skeleton = extendSkeleton(init, datasets);
      const addedJoints = skeleton.joints.slice(baseJointCount).join(", ");
      notify(createNoteEvent(`Adding ${addedJoints} to ${init.path}, whose ${baseJointCount} joints are frozen.`));
      return skeleton;
    },
    [Symbol.dispose]: () => predictor[Symbol.dispose](),
  };
}
