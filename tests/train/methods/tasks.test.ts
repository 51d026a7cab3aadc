import { describe, expect, test } from "vitest";
import { mapValues } from "../../../src/core/collections.js";
import { UserError } from "../../../src/core/errors.js";
import { range } from "../../../src/core/math.js";
import { initialWeights } from "../../../src/graph/weights.js";
import { createActionCard } from "../../../src/tasks/action/defaults.js";
import { ACTION_TASK } from "../../../src/tasks/action/task.js";
import { getClipsKey } from "../../../src/tasks/action/transforms.js";
import { createGaitCard } from "../../../src/tasks/gait/defaults.js";
import { GAIT_TASK } from "../../../src/tasks/gait/task.js";
import { buildGraph } from "../../../src/tasks/model-loading.js";
import { POSE_TASK } from "../../../src/tasks/pose/task.js";
import { tensor } from "../../../src/torch/functional.js";
import { free, liveTensorCount } from "../../../src/torch/scope.js";
import { BASELINES } from "../../../src/train/methods/registry.js";
import { Trainer } from "../../../src/train/trainer.js";
import { devices, withTensorScope } from "../../support/engine.js";

function createModel(card, seed) {
  return { card, graph: buildGraph(card), weights: initialWeights(buildGraph(card), seed) };
}

function createPoseCard(architecture, height, width = height) {
  const { student } = POSE_TASK.getBenchmarkConfig("cpu");
  return { ...student, architecture, input: { ...student.input, width, height } };
}

/** For each task: a student, a teacher with another width and input size, and the applicable methods. */
const TASK_CASES = {
  pose: {
    task: POSE_TASK,
    cards: [createPoseCard("hourglass-2x16", 64), createPoseCard("hourglass-1x32", 64, 128)],
    methods: ["fitnets", "mgd", "at", "rkd"],
  },
  action: {
    task: ACTION_TASK,
    cards: [
      createActionCard("i2d-w4", ["b", "c", "a"], { size: { width: 32 }, frames: 16 }),
      createActionCard("i2d-w8", ["a", "b", "extra", "c"], { size: { width: 64 }, frames: 8, stride: 2 }),
    ],
    methods: Object.keys(BASELINES),
  },
  gait: {
    task: GAIT_TASK,
    cards: [createGaitCard("gaitbase-w4", 5, 2), createGaitCard("deepgaitv2-10-w8", 5, 2)],
    methods: ["kd", "ctkd", "lskd", "fitnets", "mgd", "at", "collaborative", "dkd", "rkd"],
  },
};

function createTrainer(
  name,
  overrides,
  { cards = TASK_CASES[name].cards, device = "cpu", precision = "float32" } = {},
) {
  const { task } = TASK_CASES[name];
  const [initialModel, ...teachers] = cards.map(createModel);
  const recipe = {
    ...task.getBenchmarkConfig("cpu").recipe,
    task: name,
    batch: 4,
    teacher: teachers.map(() => "big.safetensors"),
    ...overrides,
  };
  return Trainer.create(task, [{ initialModel, recipe, trainingSampleCount: 8 }], teachers, {
    device,
    precision,
  });
}

function createBatch(name, step) {
  const { task, cards } = TASK_CASES[name];
  const seeds = {
    dtype: "int64",
    shape: [4],
    data: BigInt64Array.from(range(4), (sampleIndex) => BigInt(4 * step + sampleIndex)),
  };
  const [studentBatch, teacherBatch] = cards.map((card) => task.createRandomBatch(card, 4));
  const clips = teacherBatch.clips && { [getClipsKey(cards[1].input, cards[0].input)]: teacherBatch.clips };
  return { ...teacherBatch, ...clips, ...studentBatch, seeds };
}

async function trainSteps(trainer, name, steps) {
  const losses = [];
  for (const step of steps) {
    const [stepLosses] = await trainer.trainStep(createBatch(name, step));
    losses.push(mapValues(stepLosses, (loss) => loss.item()));
    free(stepLosses);
  }
  return losses;
}

const readStudentState = ({ students: [student] }) => mapValues(student.stateDict(), (values) => values.read());

describe.each(Object.keys(TASK_CASES))("%s", (name) => {
  const { methods } = TASK_CASES[name];

  test.each(devices.flatMap((device) => methods.map((method) => [method, device])))(
    "trains with %s on %s, and leaks no tensor",
    async (method, device) => {
      const initialTensorCount = liveTensorCount();
      const trainer = await createTrainer(name, { method }, { device, precision: "bfloat16" });
      // On a GPU, the steps after the first few replay a CUDA graph.
      const losses = await trainSteps(trainer, name, range(device === "cpu" ? 2 : 6));
      trainer[Symbol.dispose]();
      expect(losses.flatMap(Object.values).filter((loss) => !(loss > 0 && loss < 1e4))).toEqual([]);
      expect(liveTensorCount()).toBe(initialTensorCount);
    },
  );

  test("a control has the same losses for any method and distill config", async () => {
    const cards = TASK_CASES[name].cards.slice(0, 1);
    const losses = [];
    for (const overrides of [{}, { method: "simkd", distill: { weight: 2 } }]) {
      const trainer = await createTrainer(name, overrides, { cards });
      losses.push(await trainSteps(trainer, name, [0]));
      trainer[Symbol.dispose]();
    }
    expect(losses[1]).toEqual(losses[0]);
  });
});

test.each(["ctkd", "fitnets", "mgd", "collaborative"])(
  "%s resumes exactly from a state dict, whose objective tensors are not in the model",
  async (method) => {
    using uninterrupted = await createTrainer("gait", { method });
    using resumed = await createTrainer("gait", { method });
    await trainSteps(uninterrupted, "gait", [0]);
    resumed.students[0].loadStateDict(readStudentState(uninterrupted));
    resumed.students[0].step = 1;
    expect(await trainSteps(resumed, "gait", [1, 2])).toEqual(await trainSteps(uninterrupted, "gait", [1, 2]));
    const state = readStudentState(uninterrupted);
    const { weights } = uninterrupted.students[0].toModel();
    expect(Object.keys(state).filter((key) => key.startsWith("objective/"))).not.toEqual([]);
    expect(Object.keys(weights)).toEqual(Object.keys(createModel(TASK_CASES.gait.cards[0], 0).weights));
  },
);

test(
  "the pose adapter crops a teacher's features to the student's field of view",
  withTensorScope(() => {
    const [student, teacher] = TASK_CASES.pose.cards;
    const { features } = POSE_TASK.createAdapter(teacher, student, "cpu").alignOutputs({
      features: tensor(range(8), [1, 1, 2, 4]),
    });
    expect(features.numbers()).toEqual([1, 2, 5, 6]);
  }),
);

const createGaitCards = (...models) => models.map(([name, classes = 5]) => createGaitCard(name, classes, 2));

test.each([
  ...["kd", "ctkd", "lskd", "dkd", "fn", "simkd", "collaborative"].map((method) => [
    "pose",
    { method },
    /pose models have no classes.*such as fpd/,
  ]),
  [
    "pose",
    { method: "at", distill: { teacherCorrect: true } },
    /"distill.teacherCorrect" requires class logits.*Remove it/,
  ],
  ["pose", { method: "mgd", distill: { temperature: 2 } }, /would ignore "distill.temperature"/],
  ["pose", { method: "rkd", batch: 2 }, /--batch \(2\) to be at least 3/],
  ["pose", { method: "fitnet" }, /Did you mean "fitnets"/],
  ["pose", { method: "something" }, /Choose from fpd, kd, ctkd, .*rkd/],
  ["gait", { method: "ctkd", distill: { temperature: 2 } }, /would ignore "distill.temperature"/],
  ["gait", { method: "fn" }, /one linear layer on averaged features, and those of big.safetensors are not/],
  ["gait", { method: "simkd" }, /one linear layer on averaged features/],
  [
    "gait",
    { method: "kd" },
    /"logits", which big.safetensors does not have/,
    createGaitCards(["gaitbase-w4"], ["gaitset"]),
  ],
  ["gait", { method: "kd" }, /"logits", which gaitset does not have/, createGaitCards(["gaitset"], ["gaitbase-w4"])],
  [
    "gait",
    { method: "dkd" },
    /all of the student's classes, and big.safetensors does not/,
    createGaitCards(["gaitbase-w4"], ["gaitbase-w4", 7]),
  ],
  ["gait", { method: "lskd" }, /at least 3 classes/, createGaitCards(["gaitbase-w4", 2], ["gaitbase-w4", 2])],
])("%s with %j is rejected: %s", async (name, overrides, message, cards) => {
  const initialTensorCount = liveTensorCount();
  const error = await createTrainer(name, overrides, { cards }).catch((thrown) => thrown);
  expect(error).toBeInstanceOf(UserError);
  expect(error.message).toMatch(message);
  expect(liveTensorCount()).toBe(initialTensorCount);
});
