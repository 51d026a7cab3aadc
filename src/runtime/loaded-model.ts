import type { ModelCard } from "../core/card.js";
import type { Platform } from "./platform.js";
import type { Backend, ExportedModel } from "./session.js";

/** The base class of the models that `loadModel` returns. */
export abstract class LoadedModel<Card extends ModelCard, Image> {
  readonly task: Card["task"];
  readonly card: Card;
  readonly backend: Backend;

  constructor(
    protected readonly predictor: ExportedModel<Card>,
    protected readonly platform: Platform<Image>,
  ) {
    this.task = predictor.card.task;
    this.card = predictor.card;
    this.backend = predictor.backend;
  }

  /** Releases the ONNX Runtime session, whose memory is not garbage-collected. */
  dispose(): Promise<void> {
    return this.predictor.dispose();
  }
}
