// The teacher output cache (--bank), for offline distillation.

import { getFullPrecision } from "../backend/network.js";
import { mapValues } from "../core/collections.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { concatArrays, createNoiseArray, getByteView, unstackArray } from "../core/ndarray.js";
import { fingerprint, fingerprintWeights } from "../formats/fingerprint.js";
import type { NamedArrays } from "../graph/weights.js";
import { fingerprintModel, type TeacherModel } from "../models/model-file.js";
import { capabilities, type Hardware } from "../torch/device.js";
import { copyToDevice } from "../torch/functional.js";
import { free, scope } from "../torch/scope.js";
import type { Tensors } from "../torch/tensor.js";
import { readCachedOutputs, writeCachedOutputs } from "./output-cache.js";
import { createOnlineTeacher, type Teacher, type TeacherAdapter } from "./teacher.js";

/** Lets the cached outputs of one view of a sample serve all augmentations of that sample. */
export interface CachedOutputTransform {
  /** Returns the views whose outputs are cached, under the keys of a batch. */
  selectCachedViews(batch: Tensors): Tensors;
  /** Converts the teacher's outputs for the cached views to its outputs for the batch's augmented views. */
  transformOutputs(outputs: Tensors, batch: Tensors): Tensors;
}

/** The transform of tasks whose batches repeat a fixed set of views. */
const IDENTITY_TRANSFORM: CachedOutputTransform = {
  selectCachedViews: (batch) => batch,
  transformOutputs: (outputs) => outputs,
};

const CACHE_FULL_MESSAGE =
  "The teacher output cache (--bank) is full, so uncached outputs are recomputed at each use. " +
  "Increase LISSOM_CACHE_GB, or free disk space in the cache directory.";

/**
 * A teacher that runs once on each view. A cache key is a digest of the teacher and of the view's pixels. Outputs are
 * cached before alignment, so any student can use them.
 */
class CachedTeacher implements Teacher {
  readonly #onlineTeacher: Teacher;
  #teacherDigest?: string;
  #hasReportedFullCache = false;

  constructor(
    private readonly model: TeacherModel,
    outputNames: readonly string[],
    private readonly hardware: Hardware,
    private readonly adapter: TeacherAdapter,
    private readonly notify: JobEventListener,
    private readonly transform: CachedOutputTransform,
  ) {
    const downcastOutputs = (outputs: Tensors): Tensors =>
      mapValues(outputs, (output) => output.to(hardware.precision));
    this.#onlineTeacher = createOnlineTeacher(model, outputNames, hardware, {
      ...adapter,
      alignOutputs: downcastOutputs,
    });
  }

  async forward(batch: Tensors): Promise<Tensors> {
    const { device, precision } = this.hardware;
    const sampleOutputs = await this.#readOrComputeOutputs(batch);
    return scope(() => {
      const outputs = mapValues(sampleOutputs[0], (_, name) => {
        const hostOutput = concatArrays(sampleOutputs.map((entry) => entry[name]));
        return copyToDevice(hostOutput, device).to(getFullPrecision(precision)).channelsLast();
      });
      return this.adapter.alignOutputs(this.transform.transformOutputs(outputs, batch));
    });
  }

  [Symbol.dispose](): void {
    this.#onlineTeacher[Symbol.dispose]();
  }

  /** Returns the outputs for each sample of `batch`, and caches those that were missing. */
  async #readOrComputeOutputs(batch: Tensors): Promise<NamedArrays[]> {
    const { selectCachedViews } = this.transform;
    this.#teacherDigest ??= await this.#computeTeacherDigest(batch);
    const views = unstackArray(scope(() => this.adapter.getPixels(selectCachedViews(batch)).read()));
    const keys = views.map((view) => this.#teacherDigest + fingerprint([view.shape.join(), getByteView(view)]));
    const outputsByKey = new Map(
      await Promise.all([...new Set(keys)].map(async (key) => [key, await readCachedOutputs(key)] as const)),
    );
    for (const [index, key] of keys.entries()) {
      if (outputsByKey.get(key)) continue;
      const outputs = await this.#forwardOneView(() =>
        mapValues(selectCachedViews(batch), (values) => values.slice(0, index, index + 1)),
      );
      outputsByKey.set(key, outputs);
      const isCached = await writeCachedOutputs(key, outputs);
      if (!isCached && !this.#hasReportedFullCache) this.notify(createNoteEvent(CACHE_FULL_MESSAGE));
      this.#hasReportedFullCache ||= !isCached;
    }
    return keys.map((key) => outputsByKey.get(key) as NamedArrays);
  }

  /** The batch size is always 1. In a larger batch, rounding could depend on which other views were cache misses. */
  async #forwardOneView(createView: () => Tensors): Promise<NamedArrays> {
    using tensors = new DisposableStack();
    const view = tensors.adopt(scope(createView), free);
    const outputs = tensors.adopt(await this.#onlineTeacher.forward(view), free);
    return mapValues(outputs, (output) => output.read());
  }

  /** The digest includes the outputs for a noise input, which depend on the code, the libraries and the processor. */
  async #computeTeacherDigest(batch: Tensors): Promise<string> {
    const { device, precision } = this.hardware;
    const noiseOutputs = await this.#forwardOneView(() =>
      mapValues(this.transform.selectCachedViews(batch), (values) =>
        values.dtype === "uint8"
          ? copyToDevice(createNoiseArray(values.shape.with(0, 1)), device)
          : values.slice(0, 0, 1),
      ),
    );
    const config = JSON.stringify([this.model.card, precision, capabilities.threads]);
    return fingerprint([config, fingerprintModel(this.model), fingerprintWeights(noiseOutputs)]);
  }
}

/** Creates a teacher that reads the outputs `outputNames` of `model` from the cache, and computes those not there. */
export function createCachedTeacher(
  model: TeacherModel,
  outputNames: readonly string[],
  hardware: Hardware,
  adapter: TeacherAdapter,
  notify: JobEventListener,
  transform = IDENTITY_TRANSFORM,
): Teacher {
  return new CachedTeacher(model, outputNames, hardware, adapter, notify, transform);
}
