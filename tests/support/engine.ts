import { listDevices, selectDevice } from "../../src/torch/device.js";
import { scope } from "../../src/torch/scope.js";

/** The devices that tests run on: the CPU, and the first NVIDIA GPU if there is one. */
export const devices = listDevices()
  .filter((device) => device === "cpu" || device === "cuda:0")
  .map(selectDevice);

/** Wraps a test body in a tensor scope, which frees its tensors when it returns. */
export const withTensorScope =
  (body) =>
  (...args) =>
    scope(() => void body(...args));
