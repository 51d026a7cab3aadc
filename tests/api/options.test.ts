import { once } from "node:events";
import { createServer } from "node:http";
import { expect, onTestFinished, test, vi } from "vitest";
import { compare, demo, gallery, resume, train } from "../../dist/api/index.js";
import { createTempDirectory } from "../support/temp-directory.js";

const data = createTempDirectory();

test.each([
  [/Did you mean "seeds"/, () => resume(data, { seed: 5 })],
  [/Did you mean "remove"/, () => gallery(data, { remov: "someone" })],
  [/"out": expected a path/, () => train("pose", { data, out: "" })],
  [/"out": expected a path/, () => demo("pose", { out: "" })],
  [/"overwrite": expected boolean/, () => compare("pose", { data, overwrite: "no" })],
  [
    /--unlabelled requires a teacher/,
    () => train("pose", { data, recipe: "cpu", unlabelled: data, unlabelledBatch: 4 }),
  ],
])("the API rejects an invalid option with %s", async (expectedMessage, callApi) => {
  await expect(callApi()).rejects.toThrow(expectedMessage);
});

test("compare can be aborted while it downloads a teacher", async () => {
  const controller = new AbortController();
  const unresponsiveHub = createServer(() => controller.abort(new Error("aborted by the test"))).listen(0, "127.0.0.1");
  await once(unresponsiveHub, "listening");
  onTestFinished(() => {
    unresponsiveHub.close().closeAllConnections();
    vi.unstubAllEnvs();
  });
  vi.stubEnv("HF_TOKEN", "");
  vi.stubEnv("HF_ENDPOINT", `http://127.0.0.1:${unresponsiveHub.address().port}`);
  const options = { data, model: "hourglass-1x16", teacher: "hf:owner/name", signal: controller.signal };
  await expect(compare("pose", options)).rejects.toThrow("aborted by the test");
});
