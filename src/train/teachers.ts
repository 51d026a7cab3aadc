// Selects how each teacher runs: online in floating point, online in int8, or from the teacher output cache.

import { partition } from "es-toolkit";
import { getPredictionOutput } from "../core/card.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { createCachedTeacher } from "../distill/cached-teacher.js";
import {
  createInt8Schedule,
  type Int8Check,
  type Int8Schedule,
  Int8Teacher,
  isLongEnoughForInt8,
  supportsInt8,
} from "../distill/int8-teacher.js";
import { createOnlineTeacher, type Teacher } from "../distill/teacher.js";
import { isOnnxModel, type Model, type TeacherModel } from "../models/model-file.js";
import type { Hardware } from "../torch/device.js";
import { free, keep, scope } from "../torch/scope.js";
import { getTotalBatchSize, type ResolvedRecipe } from "./recipe.js";
import type { Task } from "./task.js";

export interface TeacherOptions {
  /** Receives a note on the precision in which each teacher runs. */
  readonly notify?: JobEventListener;
  /** Replaces the task's calibration and validation schedule for int8 teachers. */
  readonly int8Schedule?: Int8Schedule;
  /** Replaces each teacher that the recipe would create, as `bench` does with one that returns constant outputs. */
  readonly wrapTeacher?: (defaultTeacher: Teacher) => Teacher;
}

/** The student that a teacher serves, and the hardware of both. */
interface StudentContext {
  readonly recipe: ResolvedRecipe;
  readonly initialModel: Model;
  readonly hardware: Hardware;
}

const isQuantizable = (model: TeacherModel, hardware: Hardware): model is Model =>
  !isOnnxModel(model) && supportsInt8(model.graph, hardware);

function createInt8Checks(task: Task, model: Model, { recipe, initialModel }: StudentContext): readonly Int8Check[] {
  return task.createInt8Checks({ recipe, student: initialModel.card, teacher: model.card });
}

/** Returns whether quantizing any of `teachers` is likely to shorten the run. */
export function shouldTryInt8(task: Task, teachers: readonly TeacherModel[], student: StudentContext): boolean {
  const { recipe, hardware } = student;
  if (task.listCachedOutputs?.(recipe).length) return false;
  if (recipe.bank || !isLongEnoughForInt8(recipe.steps, getTotalBatchSize(recipe))) return false;
  return teachers.some((model) => isQuantizable(model, hardware) && createInt8Checks(task, model, student).length > 0);
}

/** Combines two teachers that compute different outputs of one model, and takes ownership of them. */
function mergeTeachers(first: Teacher, second: Teacher): Teacher {
  return {
    forward: async (...args) => ({ ...(await first.forward(...args)), ...(await second.forward(...args)) }),
    [Symbol.dispose]() {
      for (const teacher of [first, second]) teacher[Symbol.dispose]();
    },
  };
}

function createRecipeTeacher(
  task: Task,
  model: TeacherModel,
  outputNames: readonly string[],
  student: StudentContext,
  { notify = () => {}, int8Schedule }: TeacherOptions,
): Teacher {
  const { recipe, initialModel, hardware } = student;
  const adapter = task.createAdapter(model.card, initialModel.card, hardware.device);
  keep(adapter.constants);
  const readOutputs = task.createBatchOutputReader?.(model);
  if (readOutputs) {
    return {
      forward: async (batch) => scope(() => adapter.alignOutputs(readOutputs(batch))),
      [Symbol.dispose]: () => free(adapter.constants),
    };
  }
  const [cachedNames, onlineNames] = partition(outputNames, (name) =>
    Boolean(recipe.bank || task.listCachedOutputs?.(recipe).includes(name)),
  );
  if (recipe.bank || cachedNames.length > 0) {
    const transform = task.createCachedOutputTransform?.(model.card, cachedNames);
    const cachedTeacher = createCachedTeacher(model, cachedNames, hardware, adapter, notify, transform);
    if (onlineNames.length === 0) return cachedTeacher;
    return mergeTeachers(cachedTeacher, createRecipeTeacher(task, model, onlineNames, student, { notify }));
  }
  if (recipe.teacherPrecision !== "int8") return createOnlineTeacher(model, outputNames, hardware, adapter);

  function createUnquantizedTeacher(reason: string): Teacher {
    notify(createNoteEvent(`The teacher ${model.card.architecture} is not quantized to int8: ${reason}.`));
    return createOnlineTeacher(model, outputNames, hardware, adapter);
  }
  if (!isQuantizable(model, hardware)) {
    return createUnquantizedTeacher("that requires a convolutional, non-ONNX model and a CPU with VNNI");
  }
  const checks = createInt8Checks(task, model, student);
  if (checks.length === 0) return createUnquantizedTeacher("this run has no labels to validate its accuracy on");
  const checkedOutputNames = [...new Set([...outputNames, getPredictionOutput(model.card)])];
  const schedule = int8Schedule ?? createInt8Schedule(getTotalBatchSize(recipe), checks);
  return new Int8Teacher(model, checkedOutputNames, hardware, adapter, schedule, notify);
}

/** Creates a teacher that computes the outputs `outputNames` of `model`, in the way that the student's recipe selects. */
export function createTeacher(
  task: Task,
  model: TeacherModel,
  outputNames: readonly string[],
  student: StudentContext,
  options: TeacherOptions,
): Teacher {
  const teacher = createRecipeTeacher(task, model, outputNames, student, options);
  return options.wrapTeacher?.(teacher) ?? teacher;
}
