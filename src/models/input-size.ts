import { UserError } from "../core/errors.js";

/** An imported file does not determine the model's input size, and the options do not specify it. */
export class UnknownInputSizeError extends UserError {
  constructor(modelName: string) {
    super(
      `${modelName}: the file does not record its input size. Pass the size that the model was trained at with --size, ` +
        "or pass --data to choose it by score.",
    );
  }
}
