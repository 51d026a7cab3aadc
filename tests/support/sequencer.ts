import { BaseSequencer } from "vitest/node";

/** Vitest starts the largest files first. These files are small but slow, so they would otherwise finish last. */
const SLOW_TEST_PATTERN =
  /\/tests\/.*(lsp-teacher|tutorials|cli\/commands|onnx\/writer|distributed\/equality|crash-recovery)\.test\.ts$/;

export class SlowFirst extends BaseSequencer {
  async sort(files) {
    return (await super.sort(files)).toSorted(
      (a, b) => SLOW_TEST_PATTERN.test(b.moduleId) - SLOW_TEST_PATTERN.test(a.moduleId),
    );
  }
}
