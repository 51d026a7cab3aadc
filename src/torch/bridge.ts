import { createRequire } from "node:module";

/** A key into the addon's table of live tensors. `Tensor` is the only implementation. */
interface TensorHandle {
  readonly handle: number;
}

export interface TensorMetadata {
  readonly shape: number[];
  readonly scalarType: number;
  readonly device: string;
}

export interface Capabilities {
  readonly threads: number;
  readonly oneDnn: boolean;
  readonly cpuBfloat16: boolean;
  readonly cpuInt8: boolean;
  readonly gpus: number;
  readonly gpuBfloat16: boolean;
  readonly mps: boolean;
}

export interface CapturedGraph {
  replay(): void;
  release(): void;
}

/** The exports of the Node-API addon native/bridge/bridge.cc. */
interface Bridge {
  setTensorFactory(createTensor: (handle: number) => TensorHandle): void;
  freeTensor(handle: number): void;
  countTensors(): number;
  getMetadata(tensor: TensorHandle): TensorMetadata;
  copyBytes(tensor: TensorHandle, bytes: Uint8Array, intoTensor: boolean): void;
  findOperator(name: string, overload: string): number | null;
  callOperator(operatorId: number, ...args: unknown[]): unknown;
  /** Returns the previous mode. */
  setGradientMode(enabled: boolean): boolean;
  computeGradients<T extends TensorHandle>(scalar: T, inputs: readonly T[]): (T | null)[];
  attachBackward<T extends TensorHandle>(
    inputs: readonly T[],
    output: T,
    saved: readonly T[],
    backward: (outputGradient: T, saved: T[]) => void,
  ): T;
  /** Delivers the result of the `backward` callback that is running. */
  setInputGradients(gradients: readonly (TensorHandle | null)[]): void;
  getCapabilities(): Capabilities;
  selectAccelerator(device: string): void;
  tuneConvolutions(enabled: boolean): void;
  synchronize(): void;
  getPeakAcceleratorBytes(): number;
  releaseFreeMemory(): void;
  setThreadSpinTime(milliseconds: number): void;
  tryLock(fileDescriptor: number): boolean;
  /** Exists only if the addon was compiled with CUDA's headers. */
  captureGraph?(callback: () => void): CapturedGraph;
}

if (!process.env.LISSOM_BRIDGE) {
  throw new Error("libtorch is not loaded: LISSOM_BRIDGE is unset. Start this script with `lissom run SCRIPT`.");
}

export const bridge: Bridge = createRequire(import.meta.url)(process.env.LISSOM_BRIDGE);
