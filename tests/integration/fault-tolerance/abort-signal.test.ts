import { readdirSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import * as library from "../../../dist/api/index.js";
import { copyReleasedFixtures, getFixturePath } from "../../support/released-fixtures.js";
import { createTempDirectory } from "../../support/temp-directory.js";

const data = getFixturePath("pose");
const model = getFixturePath("pose/custom.safetensors");
const gallery = getFixturePath("gait/people.gallery");
const outputDirectory = createTempDirectory();
const out = join(outputDirectory, "run");

/** The positional arguments and the required options of each library function. */
const CALLS = {
  train: [["pose"], { data, out }],
  distill: [["pose"], { data, out, teacher: model }],
  compare: [["pose"], { data, out, teacher: model }],
  extend: [[model], { data, out }],
  prelabel: [[model, data], { count: 1, out }],
  check: [["pose"], { data }],
  evaluate: [[model], { data }],
  score: [["pose"], { data, predictions: model }],
  importModel: [["pose", model], { out: `${out}.safetensors` }],
  exportModel: [[model], { out: `${out}.onnx` }],
  enroll: [[model, data], { gallery: `${out}.gallery` }],
  identify: [[model, data], { gallery }],
  resume: [[(await copyReleasedFixtures("pose"))("run")]],
  report: [[getFixturePath("pose/run")]],
  predict: [[model, data]],
  gallery: [[gallery]],
  serve: [[model]],
  bench: [["pose"]],
  demo: [["pose"]],
  doctor: [[]],
  runScript: [[model, []]],
};
const libraryFunctions = Object.entries(library).filter(([name]) => name !== "UserError");

test.each(libraryFunctions)(
  "%s honors an aborted signal, and rejects missing options",
  async (name, libraryFunction) => {
    const [positionalArgs, requiredOptions] = CALLS[name];
    const callWithSignal = (signal) => libraryFunction(...positionalArgs, { ...requiredOptions, signal });
    const reason = new RangeError("aborted by the test");
    await expect(callWithSignal(AbortSignal.abort(reason))).rejects.toBe(reason);
    await expect(callWithSignal(new AbortController())).rejects.toThrow(/AbortSignal/);
    if (requiredOptions) await expect(libraryFunction(...positionalArgs)).rejects.toThrow(library.UserError);
    expect(readdirSync(outputDirectory)).toEqual([]);
  },
);
