import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { getCacheDirectory } from "../platform/cache.js";
import { ensureFfmpeg } from "../platform/install/ffmpeg.js";
import { ensureLibtorch, type Libtorch } from "../platform/install/libtorch.js";
import { supportsCudaGraphs } from "../torch/cuda-graph.js";
import { capabilities, getFastestPrecision, listDevices, type Precision, selectDevice } from "../torch/device.js";
import { full } from "../torch/functional.js";
import { conv2d } from "../torch/nn-functional.js";
import { scope } from "../torch/scope.js";
import type { Device } from "../torch/tensor.js";

export interface Diagnosis {
  readonly node: string;
  readonly libtorch: Libtorch;
  readonly cache: string;
  readonly threads: number;
  /** The devices that passed a test convolution, each with its fastest precision. */
  readonly devices: readonly { readonly name: Device; readonly precision: Precision }[];
  readonly cudaGraphs: boolean;
  /** The path of ffmpeg, which only video requires. */
  readonly ffmpeg: string | null;
}

function testDevice(device: Device): Diagnosis["devices"][number] {
  const precision = getFastestPrecision(selectDevice(device));
  const sum = scope(() => {
    const ones = full([1, 8, 3, 3], 1, { device, dtype: precision });
    return conv2d(ones, ones).item();
  });
  if (sum !== 72) throw new Error(`The test convolution on ${device} returned ${sum}, expected 72.`);
  return { name: device, precision };
}

export async function runDoctorJob(_request: null, notify: JobEventListener): Promise<Diagnosis> {
  return {
    node: process.version,
    libtorch: await ensureLibtorch(() => {}),
    cache: getCacheDirectory(),
    threads: capabilities.threads,
    devices: listDevices().map(testDevice),
    cudaGraphs: supportsCudaGraphs("cuda"),
    ffmpeg: await ensureFfmpeg(notify).catch(({ message }: Error) => {
      notify(createNoteEvent(message));
      return null;
    }),
  };
}
