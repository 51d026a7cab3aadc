// Optimizers, weight averaging and learning rate schedules.

import { mapValues } from "../core/collections.js";
import type { NamedArrays } from "../graph/weights.js";
import { withoutGradients } from "../torch/autograd.js";
import { full, stack, zerosLike } from "../torch/functional.js";
import {
  foreachAdd,
  foreachAdd_,
  foreachAddcdiv_,
  foreachAddcmul_,
  foreachLerp_,
  foreachMul_,
  foreachNorm,
  foreachSqrt,
  fusedAdam_,
  fusedSgd_,
} from "../torch/fused-operators.js";
import { free, keep } from "../torch/scope.js";
import { copyStateDict, type Stateful } from "../torch/stateful.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import type { Recipe } from "./recipe.js";

type OptimizerConfig = Recipe["optimizer"];
type ParameterGroup = OptimizerConfig["groups"][number];

/** The tensors of one parameter group's update. Each list has one tensor for each parameter. */
interface UpdateInputs {
  readonly parameters: Tensor[];
  readonly gradients: Tensor[];
  /** One list for each of `UpdateRule.stateNames`. */
  readonly state: Tensor[][];
  readonly learningRate: Tensor;
  readonly step: Tensor;
}

interface UpdateRule {
  /** The state tensors that the rule keeps for each parameter. Checkpoints store these names. */
  readonly stateNames: readonly string[];
  apply(inputs: UpdateInputs, config: OptimizerConfig): void;
}

function createAdamRule(decoupledWeightDecay: boolean): UpdateRule {
  return {
    stateNames: ["mean", "meanSquare"],
    apply({ parameters, gradients, state: [means, meanSquares], learningRate, step }, { betas, weightDecay, epsilon }) {
      const options = { step, learningRate, betas, weightDecay, epsilon, decoupledWeightDecay };
      fusedAdam_(parameters, gradients, means, meanSquares, options);
    },
  };
}

/** Each rule computes what the optimizer of the same name in `torch.optim` does. */
const UPDATE_RULES: Record<OptimizerConfig["name"], UpdateRule> = {
  adam: createAdamRule(false),
  adamw: createAdamRule(true),
  sgd: {
    stateNames: ["velocity"],
    apply({ parameters, gradients, state: [velocities], learningRate }, { weightDecay, momentum }) {
      fusedSgd_(parameters, gradients, velocities, { learningRate, momentum, weightDecay });
    },
  },
  rmsprop: {
    stateNames: ["meanSquare"],
    apply({ parameters, gradients, state: [meanSquares], learningRate }, { weightDecay, smoothing, epsilon }) {
      const decayedGradients = foreachAdd(gradients, parameters, weightDecay);
      foreachMul_(meanSquares, smoothing);
      foreachAddcmul_(meanSquares, decayedGradients, decayedGradients, 1 - smoothing);
      const denominators = foreachSqrt(meanSquares);
      foreachAdd_(denominators, epsilon);
      foreachMul_(decayedGradients, learningRate);
      foreachAddcdiv_(parameters, decayedGradients, denominators, -1);
    },
  },
};

/** Scales `gradients` so that their global L2 norm is at most `maxNorm`, like PyTorch's `clip_grad_norm_`. */
function clipGradientNorm(gradients: readonly (Tensor | null)[], maxNorm: number): (Tensor | null)[] {
  const norms = foreachNorm(gradients.filter((gradient) => gradient !== null));
  const scale = stack(norms).square().sum().sqrt().add(1e-6).reciprocal().mul(maxNorm).clampMax(1);
  // The product is not in place, because autograd may return one tensor as the gradient of several parameters.
  return gradients.map((gradient) => gradient?.mul(scale) ?? null);
}

/** Updates `parameters` in place. It owns its state, but not the parameters. */
export class Optimizer implements Stateful, Disposable {
  readonly #state: Tensors;
  readonly #rule: UpdateRule;
  /** The parameter keys of each group. Those that match no group's pattern are under `undefined`. */
  readonly #keysByGroup: Map<ParameterGroup | undefined, string[]>;

  constructor(
    readonly parameters: Tensors,
    private readonly config: OptimizerConfig,
  ) {
    this.#rule = UPDATE_RULES[config.name];
    this.#keysByGroup = Map.groupBy(Object.keys(parameters), (key) =>
      config.groups.find(({ keys }) => key.match(keys)),
    );
    const stateEntries = this.#rule.stateNames.flatMap((name) =>
      Object.entries(parameters).map(([key, parameter]) => [`${name}/${key}`, zerosLike(parameter)]),
    );
    const [{ device }] = Object.values(parameters);
    this.#state = keep({ step: full([], 0, { device }), ...Object.fromEntries(stateEntries) });
  }

  /**
   * `gradients` has one entry for each parameter, in order; null leaves that parameter unchanged. `learningRate` is a
   * tensor so that it can change between replays of a CUDA graph.
   */
  step(gradients: readonly (Tensor | null)[], learningRate: Tensor): void {
    withoutGradients(() => {
      const { clipNorm } = this.config;
      const clipped = clipNorm ? clipGradientNorm(gradients, clipNorm) : gradients;
      const gradientsByKey = new Map(Object.keys(this.parameters).map((key, index) => [key, clipped[index]]));
      const step = this.#state.step.add_(1);
      for (const [group, groupKeys] of this.#keysByGroup) {
        const { lrScale = 1, weightDecay = this.config.weightDecay } = group ?? {};
        const keys = groupKeys.filter((key) => gradientsByKey.get(key));
        if (keys.length === 0) continue;
        const inputs = {
          parameters: keys.map((key) => this.parameters[key]),
          gradients: keys.map((key) => gradientsByKey.get(key) as Tensor),
          state: this.#rule.stateNames.map((name) => keys.map((key) => this.#state[`${name}/${key}`])),
          learningRate: learningRate.mul(lrScale),
          step,
        };
        this.#rule.apply(inputs, { ...this.config, weightDecay });
      }
    });
  }

  stateDict(): Tensors {
    return this.#state;
  }

  loadStateDict(state: NamedArrays): void {
    copyStateDict(this.#state, state);
  }

  [Symbol.dispose](): void {
    free(this.#state);
  }
}

/** An exponential moving average (EMA) of a network's weights, including its running statistics. */
export class WeightAverage implements Stateful, Disposable {
  readonly #averages: Tensors;

  constructor(
    private readonly weights: Tensors,
    private readonly decay: number,
  ) {
    this.#averages = keep(withoutGradients(() => mapValues(weights, (weight) => weight.clone())));
  }

  /** Adds the weights after `stepCount` steps. The decay starts low, so that a short run forgets its initial weights. */
  update(stepCount: number): void {
    const decay = Math.min(this.decay, stepCount / (stepCount + 9));
    withoutGradients(() => foreachLerp_(Object.values(this.#averages), Object.values(this.weights), 1 - decay));
  }

  stateDict(): Tensors {
    return this.#averages;
  }

  loadStateDict(state: NamedArrays): void {
    copyStateDict(this.#averages, state);
  }

  [Symbol.dispose](): void {
    free(this.#averages);
  }
}

/** Returns the multiplier of the base learning rate at `step`, counted from 0, in a run of `stepCount` steps. */
export function computeLrFactor(schedule: Recipe["schedule"], step: number, stepCount: number): number {
  const { name, maxWarmupFraction, milestones, factor, span, floor, every } = schedule;
  const maxWarmupSteps = maxWarmupFraction === undefined ? Infinity : Math.ceil(maxWarmupFraction * stepCount);
  const warmupSteps = Math.min(schedule.warmupSteps, maxWarmupSteps);
  const progress = Math.min(1, (step - (step % every)) / (span * stepCount));
  const decayFactors = {
    constant: 1,
    step: factor ** milestones.filter((milestone) => step >= Math.round(milestone * stepCount)).length,
    cosine: floor + ((1 - floor) * (1 + Math.cos(Math.PI * progress))) / 2,
  };
  return Math.min(1, (step + 1) / warmupSteps) * decayFactors[name];
}
