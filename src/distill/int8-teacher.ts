// Post-training quantization of a teacher, calibrated and validated on the run's first batches.

import type { Network } from "../backend/network.js";
import { foldGraph } from "../backend/passes/fold.js";
import { freezeNetwork } from "../backend/passes/freeze.js";
import { fuseGraph } from "../backend/passes/fuse.js";
import {
  findQuantizableNodes,
  observeActivationRanges,
  RANGE_TOP_K,
  selectCalibrationRange,
  selectLargestRanges,
} from "../backend/passes/quantize.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { sum } from "../core/math.js";
import { countMacs } from "../graph/count.js";
import { type Graph, listNodes, selectOutputs } from "../graph/graph.js";
import { channelsOf } from "../graph/layers.js";
import type { NamedArrays } from "../graph/weights.js";
import type { Model } from "../models/model-file.js";
import { capabilities, type Hardware, releaseFreeMemory } from "../torch/device.js";
import { concat, full, stack } from "../torch/functional.js";
import { getProcessGroup } from "../torch/process-group.js";
import { free, keep, scope } from "../torch/scope.js";
import { copyStateDict } from "../torch/stateful.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import type { StepInfo, Teacher, TeacherAdapter } from "./teacher.js";

/** One accuracy measure on which the int8 teacher is compared with its float32 reference. */
export interface Int8Check {
  readonly name: string;
  /** The largest accepted mean degradation, in percentage points. */
  readonly limit: number;
  /** Returns the `degradation` of the quantized outputs for each item, and a `mask` of the items that count. */
  measure(
    referenceOutputs: Tensors,
    quantizedOutputs: Tensors,
    batch: Tensors,
    labelledRows: number,
  ): { degradation: Tensor; mask: Tensor };
}

/** Activation ranges are observed before `calibrationEndStep`. From then until `validationEndStep`, `checks` run. */
export interface Int8Schedule {
  readonly calibrationEndStep: number;
  readonly validationEndStep: number;
  readonly checks: readonly Int8Check[];
}

const CALIBRATION_SAMPLE_COUNT = 64;
const VALIDATION_SAMPLE_COUNT = 400;
/** A run must be this many times as long as its schedule, since one schedule step costs the time that three int8 steps save. */
const MIN_RUN_TO_SCHEDULE_RATIO = 8;

export function createInt8Schedule(batchSize: number, checks: readonly Int8Check[]): Int8Schedule {
  const calibrationEndStep = Math.ceil(CALIBRATION_SAMPLE_COUNT / batchSize);
  const validationEndStep = calibrationEndStep + Math.ceil(VALIDATION_SAMPLE_COUNT / batchSize);
  return { calibrationEndStep, validationEndStep, checks };
}

/** Switches to int8 after one step, for timing a teacher that has passed its checks. */
export const UNCHECKED_INT8_SCHEDULE: Int8Schedule = { calibrationEndStep: 1, validationEndStep: 1, checks: [] };

export function isLongEnoughForInt8(stepCount: number, batchSize: number): boolean {
  return stepCount >= MIN_RUN_TO_SCHEDULE_RATIO * createInt8Schedule(batchSize, []).validationEndStep;
}

/**
 * Returns whether over half of the MACs of `graph` can be quantized, and the processors of all ranks have fast int8
 * instructions. The ranks must agree, because calibration and validation are collective operations.
 */
export function supportsInt8(graph: Graph, { device, precision }: Hardware): boolean {
  const hasFastInt8 = device === "cpu" && precision !== "float64" && capabilities.cpuInt8;
  if (getProcessGroup().allGatherObject(hasFastInt8).includes(false)) return false;
  const quantizableNodes = findQuantizableNodes(graph);
  return countMacs(graph, undefined, (node) => quantizableNodes.has(node)) > countMacs(graph) / 2;
}

/** `totals` has each check's summed degradation and item count. A check that counted no items fails. */
function evaluateChecks(
  checks: readonly Int8Check[],
  totals: readonly number[],
): { hasPassed: boolean; summary: string } {
  const degradations = checks.map((_, index) => (100 * totals[2 * index]) / totals[2 * index + 1]);
  const descriptions = checks.map(({ name, limit }, index) =>
    Number.isNaN(degradations[index])
      ? `${name} could not be measured`
      : `${name} ${degradations[index].toFixed(2)} (limit ${limit})`,
  );
  return {
    hasPassed: checks.every(({ limit }, index) => Math.abs(degradations[index]) <= limit),
    summary: descriptions.join("; "),
  };
}

/** Returns the channel count of each node of the frozen graph. libtorch's meta device computes shapes, not values. */
function listFrozenChannelCounts(graph: Graph, weights: NamedArrays): number[] {
  const metaHardware = { device: "meta", precision: "float32" } as const;
  return scope(() => listNodes(fuseGraph(foldGraph(graph, weights, metaHardware).graph)).map(channelsOf));
}

/**
 * A teacher that returns float32 outputs during its `schedule`, while its int8 form is calibrated and validated on the
 * same batches. After that it runs in int8 if every check passed, and otherwise in the run's precision.
 */
export class Int8Teacher implements Teacher {
  readonly #graph: Graph;
  readonly #channelCounts: number[];
  /** A scalar: the number of schedule steps started. */
  readonly #observedStepCount: Tensor;
  /** [RANGE_TOP_K, 2, channels of all nodes]: the largest per-sample activation ranges. */
  readonly #activationRanges: Tensor;
  /** [checks, 2]: each check's summed degradation and item count. */
  readonly #checkTotals: Tensor;
  #currentStep = -1;
  #referenceNetwork?: Network;
  #quantizedNetwork?: Network;
  /** The network that runs after the schedule. */
  #selectedNetwork?: Network;

  constructor(
    private readonly model: Model,
    outputNames: readonly string[],
    private readonly hardware: Hardware,
    private readonly adapter: TeacherAdapter,
    private readonly schedule: Int8Schedule,
    private readonly notify: JobEventListener,
  ) {
    this.#graph = selectOutputs(model.graph, outputNames);
    this.#channelCounts = listFrozenChannelCounts(this.#graph, model.weights);
    this.#observedStepCount = keep(full([], 0));
    this.#activationRanges = keep(full([RANGE_TOP_K, 2, sum(this.#channelCounts)], 0));
    this.#checkTotals = keep(full([schedule.checks.length, 2], 0, { dtype: "float64" }));
  }

  async forward(batch: Tensors, stepInfo: StepInfo): Promise<Tensors> {
    const { step } = stepInfo;
    return scope(() => {
      const input = this.adapter.getInput(batch);
      if (step < this.schedule.validationEndStep && !this.#hasMissedSteps(step)) {
        return this.#forwardDuringSchedule(input, batch, stepInfo);
      }
      this.#selectedNetwork ??= this.#selectNetwork(step);
      return this.adapter.alignOutputs(this.#selectedNetwork.forward(input));
    });
  }

  stateDict(): Tensors {
    return { steps: this.#observedStepCount, reaches: this.#activationRanges, tallies: this.#checkTotals };
  }

  loadStateDict(state: NamedArrays): void {
    copyStateDict(this.stateDict(), state);
  }

  [Symbol.dispose](): void {
    for (const network of [this.#referenceNetwork, this.#quantizedNetwork, this.#selectedNetwork]) {
      network?.[Symbol.dispose]();
    }
    free([this.stateDict(), this.adapter.constants]);
  }

  /** True if the run resumed from a checkpoint that lacks this teacher's state. */
  #hasMissedSteps(step: number): boolean {
    return this.#observedStepCount.item() < Math.min(step, this.schedule.validationEndStep);
  }

  #forwardDuringSchedule(input: Tensor, batch: Tensors, { step, labelledRows }: StepInfo): Tensors {
    this.#referenceNetwork ??= freezeNetwork(this.#graph, this.model.weights, {
      ...this.hardware,
      precision: "float32",
    });
    const referenceNetwork = this.#referenceNetwork;
    // When students that share this teacher resume from different steps, it receives some steps a second time.
    const isRepeatedStep = step !== this.#currentStep && step < this.#observedStepCount.item();
    if (isRepeatedStep) return this.adapter.alignOutputs(referenceNetwork.forward(input));
    this.#currentStep = step;
    this.#observedStepCount.copy_(full([], step + 1));
    return step < this.schedule.calibrationEndStep
      ? this.#forwardAndCalibrate(referenceNetwork, input)
      : this.#forwardAndValidate(referenceNetwork, input, batch, labelledRows);
  }

  #forwardAndCalibrate(referenceNetwork: Network, input: Tensor): Tensors {
    const nodeRanges: Tensor[] = [];
    const outputs = referenceNetwork.forward(input, {
      observe: (activation) => nodeRanges.push(keep(scope(() => observeActivationRanges(activation)))),
    });
    const batchRanges = getProcessGroup().allGather(concat(nodeRanges, 2));
    this.#activationRanges.copy_(selectLargestRanges(concat([batchRanges, this.#activationRanges])));
    free(nodeRanges);
    return this.adapter.alignOutputs(outputs);
  }

  #forwardAndValidate(referenceNetwork: Network, input: Tensor, batch: Tensors, labelledRows: number): Tensors {
    this.#quantizedNetwork ??= this.#createQuantizedNetwork();
    const referenceOutputs = this.adapter.alignOutputs(referenceNetwork.forward(input));
    const quantizedOutputs = this.adapter.alignOutputs(this.#quantizedNetwork.forward(input));
    const batchTotals = stack(
      this.schedule.checks.map(({ measure }) => {
        const { degradation, mask } = measure(referenceOutputs, quantizedOutputs, batch, labelledRows);
        return stack([degradation.mul(mask), mask].map((values) => values.to("float64").sum()));
      }),
    );
    getProcessGroup().allReduce([batchTotals]);
    this.#checkTotals.add_(batchTotals);
    return referenceOutputs;
  }

  #createQuantizedNetwork(): Network {
    return scope(() => {
      const nodeRanges = selectCalibrationRange(this.#activationRanges).split(this.#channelCounts, 1);
      return freezeNetwork(this.#graph, this.model.weights, this.hardware, nodeRanges);
    });
  }

  #selectNetwork(step: number): Network {
    const { hasPassed, summary } = evaluateChecks(this.schedule.checks, this.#checkTotals.numbers());
    const precision = hasPassed ? "int8" : this.hardware.precision;
    const decision = `The teacher ${this.model.card.architecture} runs in ${precision} from step ${step}`;
    if (this.#hasMissedSteps(step)) {
      this.notify(
        createNoteEvent(`${decision}, because the checkpoint has no int8 calibration state for this teacher.`),
      );
    } else if (step === this.schedule.validationEndStep) {
      this.notify(createNoteEvent(`${decision}. Degradation in int8, in percentage points: ${summary}.`));
    }
    this.#referenceNetwork?.[Symbol.dispose]();
    releaseFreeMemory();
    if (hasPassed) return this.#quantizedNetwork ?? this.#createQuantizedNetwork();
    this.#quantizedNetwork?.[Symbol.dispose]();
    return freezeNetwork(this.#graph, this.model.weights, this.hardware);
  }
}
