// Checks that the student and the teachers have the outputs that a baseline method reads.

import { UserError } from "../../core/errors.js";
import type { DistillConfig } from "../../distill/objective.js";
import { isOnnxModel, type Model, type TeacherModel } from "../../models/model-file.js";
import type { MethodContext, Task } from "../task.js";

export interface BaselineContext extends MethodContext {
  readonly task: Task;
}

type DistillKey = keyof DistillConfig;

/** Throws an error that names the `requirement` of the recipe's method, or of its `distillKey` if one is given. */
export function throwUnmetRequirement(
  { task, recipe, teachers }: BaselineContext,
  requirement: string,
  distillKey?: DistillKey,
): never {
  if (distillKey) throw new UserError(`"distill.${distillKey}" requires ${requirement}. Remove it from the recipe.`);
  const alternative = teachers.some(isOnnxModel) ? task.onnxTeacherMethod : Object.keys(task.methods)[0];
  throw new UserError(
    `The method ${recipe.method} requires ${requirement}. Choose another --method, such as ${alternative}.`,
  );
}

/** Returns a teacher's path, or the student's architecture. */
export function getModelName({ recipe, teachers }: BaselineContext, model: TeacherModel): string {
  return recipe.teacher[teachers.indexOf(model)] ?? model.card.architecture;
}

export function assertHasOutput(
  context: BaselineContext,
  models: readonly TeacherModel[],
  outputName: string,
  distillKey?: DistillKey,
): void {
  const incompleteModel = models.find(({ graph }) => !graph[outputName]);
  if (!incompleteModel) return;
  const requirement = `the output "${outputName}", which ${getModelName(context, incompleteModel)} does not have`;
  throwUnmetRequirement(context, requirement, distillKey);
}

/** Returns `model` if it has the output "features". An ONNX model never does, so the result has layers and weights. */
export function requireFeatures(context: BaselineContext, model: TeacherModel): Model {
  assertHasOutput(context, [model], "features");
  return model as Model;
}

/** Throws unless `outputName` is a feature map with the same number of axes in the student and in every teacher. */
export function assertFeatureMaps(context: BaselineContext, outputName: string): void {
  const { student, teachers } = context;
  assertHasOutput(context, [student, ...teachers], outputName);
  const countAxes = ({ graph }: TeacherModel): number => graph[outputName].shape.length;
  if (countAxes(student) < 3) {
    const requirement = `"${outputName}" to be a feature map, but in ${getModelName(context, student)} it is a vector`;
    throwUnmetRequirement(context, requirement);
  }
  const mismatch = teachers.find((teacher) => countAxes(teacher) !== countAxes(student));
  if (!mismatch) return;
  const axisCounts = `${countAxes(student)} in the student and ${countAxes(mismatch)} in ${getModelName(context, mismatch)}`;
  throwUnmetRequirement(context, `"${outputName}" to have the same number of axes, but it has ${axisCounts}`);
}

/** Returns each teacher's index of each of the student's classes. Throws if a teacher lacks one of them. */
export function getClassOrders(context: BaselineContext, distillKey?: DistillKey): number[][] {
  const { task, recipe, student, teachers } = context;
  if (!task.findClassOrder) {
    throwUnmetRequirement(context, `class logits, and ${recipe.task} models have no classes`, distillKey);
  }
  assertHasOutput(context, teachers, "logits", distillKey);
  return teachers.map((teacher) => {
    const requirement = `a teacher that has all of the student's classes, and ${getModelName(context, teacher)} does not`;
    return task.findClassOrder?.(teacher.card, student.card) ?? throwUnmetRequirement(context, requirement, distillKey);
  });
}
