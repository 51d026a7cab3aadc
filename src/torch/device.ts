import { UserError } from "../core/errors.js";
import { bridge, type Capabilities } from "./bridge.js";
import { getProcessGroup } from "./process-group.js";
import type { Device } from "./tensor.js";

/** The dtype that a network computes in. Its weights are float32, or float64 at float64 precision. */
export type Precision = "float64" | "float32" | "bfloat16";

export interface Hardware {
  readonly device: Device;
  readonly precision: Precision;
}

/** The values of --device and --precision, either of which may be "auto". */
export interface HardwareOptions {
  readonly device: string;
  readonly precision: Precision | "auto";
}

export const capabilities: Capabilities = bridge.getCapabilities();

/** Lists the available devices in the order that "auto" prefers them. */
export function listDevices(): Device[] {
  const gpus = Array.from({ length: capabilities.gpus }, (_, index) => `cuda:${index}`);
  return [...gpus, "cpu", ...(capabilities.mps ? ["mps:0"] : [])];
}

/** In a distributed job, the ranks that see the same GPUs use one each. */
function getLocalDevice(requested: string): string {
  const { worldSize, gpuPeers } = getProcessGroup();
  if (worldSize === 1 || requested === "cpu" || (requested === "auto" && capabilities.gpus === 0)) return requested;
  if (requested !== "auto" && requested !== "cuda") {
    throw new UserError(
      `Several processes cannot use --device ${requested}. Use cpu, or cuda with CUDA_VISIBLE_DEVICES.`,
    );
  }
  if (gpuPeers.size <= capabilities.gpus) return `cuda:${gpuPeers.rank}`;
  throw new UserError(
    `The process count on this machine (${gpuPeers.size}) must not exceed its GPU count (${capabilities.gpus}). ` +
      "Reduce --processes, or pass --device cpu.",
  );
}

let hasWarnedOfCpuFallback = false;

/** Resolves and initializes the `requested` device. "auto" is the first NVIDIA GPU, or else the CPU. */
export function selectDevice(requested = "auto"): Device {
  const gpuHint = capabilities.gpus === 0 ? process.env.LISSOM_GPU_HINT : undefined;
  if (gpuHint && requested.startsWith("cuda")) throw new UserError(`--device ${requested} found no GPU. ${gpuHint}`);
  if (gpuHint && requested === "auto" && !hasWarnedOfCpuFallback) {
    process.emitWarning(`This job runs on the CPU, because libtorch found no GPU. ${gpuHint}`);
    hasWarnedOfCpuFallback = true;
  }
  const name = getLocalDevice(requested);
  const devices = listDevices();
  const device = name === "auto" ? devices[0] : devices.find((item) => item === name || item === `${name}:0`);
  if (!device) {
    throw new UserError(`This machine has no device "${name}". Set --device to one of auto, ${devices.join(", ")}.`);
  }
  if (device !== "cpu") bridge.selectAccelerator(device);
  return device;
}

export function getFastestPrecision(device: Device): Precision {
  const hasBfloat16 =
    device === "cpu" ? capabilities.cpuBfloat16 : device.startsWith("cuda") && capabilities.gpuBfloat16;
  return hasBfloat16 ? "bfloat16" : "float32";
}

export function selectHardware(options: HardwareOptions): Hardware {
  const device = selectDevice(options.device);
  return { device, precision: options.precision === "auto" ? getFastestPrecision(device) : options.precision };
}

/** Waits for the kernels queued on `device` to finish. */
export function synchronize(device: Device): void {
  if (device !== "cpu") bridge.synchronize();
}

/**
 * Returns free heap pages to the operating system. Call it after work that fragments the heap into blocks too small
 * for a step's activations, such as preparing a large network.
 */
export function releaseFreeMemory(): void {
  bridge.releaseFreeMemory();
}

/** Returns this process's peak reserved memory on a CUDA device, and its peak resident set size on any other. */
export function getPeakMemoryBytes(device: Device): number {
  return device.startsWith("cuda") ? bridge.getPeakAcceleratorBytes() : process.resourceUsage().maxRSS * 1024;
}
