import { mapValues } from "../../core/collections.js";
import { getRegistryEntry, UserError } from "../../core/errors.js";
import type { Objective } from "../../distill/objective.js";
import { isModulePath, loadUserFunction } from "../../platform/user-modules.js";
import { free } from "../../torch/scope.js";
import type { Method, MethodContext, Task } from "../task.js";
import { type Baseline, createBaselineObjective } from "./baseline.js";
import { fn, simkd } from "./classifier-reuse.js";
import { collaborative } from "./collaborative.js";
import { at, fitnets, mgd, rkd } from "./feature.js";
import { ctkd, dkd, kd, lskd } from "./logit.js";

/** The task-independent distillation methods, by the name in a recipe's `method`. */
export const BASELINES: Readonly<Record<string, Baseline>> = {
  kd,
  ctkd,
  lskd,
  fitnets,
  fn,
  mgd,
  simkd,
  at,
  collaborative,
  dkd,
  rkd,
};

/** With no teachers, every built-in method is the task's supervised loss. */
function getBuiltInMethod(task: Task, name: string): Method {
  const baselineMethods = mapValues(BASELINES, (baseline): Method => {
    return (context) => createBaselineObjective(baseline, { ...context, task });
  });
  const method = getRegistryEntry({ ...task.methods, ...baselineMethods }, name, "method");
  return (context) => (context.teachers.length > 0 ? method(context) : task.createLabelObjective(context));
}

function assertDistillKeysUsed(objective: Objective, { recipe: { method, distill = {} } }: MethodContext): void {
  const usedKeys: readonly string[] = objective.settings ?? [];
  const unusedKey = Object.keys(distill).find((key) => !usedKeys.includes(key));
  if (!unusedKey) return;
  free([objective.parameters, objective.state]);
  const hint =
    usedKeys.length > 0
      ? `It reads ${usedKeys.map((key) => `"distill.${key}"`).join(", ")}`
      : "Remove it from the recipe";
  throw new UserError(`The method ${method} would ignore "distill.${unusedKey}". ${hint}.`);
}

/** Resolves a recipe's `method`: the path of a custom module, one of the task's methods, or a baseline. */
export async function resolveMethod(task: Task, name: string): Promise<Method> {
  const createObjective = isModulePath(name) ? await loadUserFunction<Method>(name) : getBuiltInMethod(task, name);
  return (context) => {
    const objective = createObjective(context);
    if (!objective?.terms || !objective.outputs?.student || !objective.outputs.teacher) {
      throw new UserError(`${name}: its function must return { outputs: { student, teacher }, terms }.`);
    }
    // A control has the recipe of a distilled student, including `distill` keys that it does not use.
    if (context.teachers.length > 0) assertDistillKeysUsed(objective, context);
    return objective;
  };
}
