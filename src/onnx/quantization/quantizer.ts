import { runRewritePass } from "../../backend/passes/rewrite.js";
import type { ModelCard } from "../../core/card.js";
import type { NdArray } from "../../core/ndarray.js";
import type { Model } from "../../models/model-file.js";
import { free, keep, scope } from "../../torch/scope.js";
import { convertAffineToConv, convertHeadToLinear, type ExportModule, prepareForExport } from "../export/simplify.js";
import { serializeOnnxModel } from "../export/writer.js";
import { absorbNorms } from "./absorb-norms.js";
import { type Calibration, calibrateModel } from "./calibration.js";
import { equalizeChannels } from "./equalize.js";
import { createQuantizationPlan } from "./plan.js";

/** An int8 export with one choice of layers to keep in float. It is valid until its quantizer is disposed. */
export interface Int8Candidate {
  /** The number of layers that can run in int8. */
  readonly layers: number;
  /** The number of those layers that stay in float. */
  readonly floatLayers: number;
  serialize(card: ModelCard): Uint8Array;
}

/** Post-training quantization for ONNX export. It calibrates once, and then creates any number of candidates. */
export class OnnxQuantizer implements Disposable {
  readonly #module: ExportModule;
  readonly #calibration: Calibration;
  readonly #eligibleLayerCount: number;

  private constructor(module: ExportModule, calibration: Calibration) {
    this.#module = module;
    this.#calibration = calibration;
    this.#eligibleLayerCount = createQuantizationPlan(module.graph, calibration, 0).int8Nodes.size;
    keep(module.weights);
  }

  /** `batches` holds the calibration data: uint8 pixels, as a predictor takes them. */
  static calibrate(model: Model, batches: readonly NdArray[]): OnnxQuantizer {
    return scope(() => {
      const absorbed = absorbNorms(prepareForExport(model), batches[0]);
      const equalized = equalizeChannels({ ...absorbed, ...runRewritePass(absorbed, convertAffineToConv) }, batches);
      const module = { ...equalized, ...convertHeadToLinear(equalized) };
      return new OnnxQuantizer(module, calibrateModel(module, batches));
    });
  }

  /** Keeps in float the most sensitive layers, which have `floatFraction` of the total sensitivity. */
  createCandidate(floatFraction: number): Int8Candidate {
    const plan = createQuantizationPlan(this.#module.graph, this.#calibration, floatFraction);
    return {
      floatLayers: this.#eligibleLayerCount - plan.int8Nodes.size,
      layers: this.#eligibleLayerCount,
      serialize: (card) => serializeOnnxModel({ ...this.#module, card }, { plan }),
    };
  }

  [Symbol.dispose](): void {
    free(this.#module.weights);
  }
}
