// Runs the pose model off the main thread, so that the page stays responsive.
import { type LoadProgress, loadModel, type PoseCard, type TrackedPerson } from "lissom/runtime/wasm";

export type WorkerMessage =
  | { type: "progress"; progress: LoadProgress }
  | { type: "ready"; card: PoseCard }
  | { type: "people"; people: TrackedPerson[]; seconds: number; elapsedMs: number }
  | { type: "error"; message: string };

function sendMessage(message: WorkerMessage): void {
  postMessage(message);
}

function sendError({ message }: Error): void {
  sendMessage({ type: "error", message });
}

async function startTracking(): Promise<void> {
  const model = await loadModel(`${import.meta.env.BASE_URL}pose.onnx`, {
    task: "pose",
    threads: 1,
    warmUp: true,
    onProgress: (progress) => sendMessage({ type: "progress", progress }),
  });
  const tracker = model.track();

  async function trackFrame(frame: VideoFrame): Promise<void> {
    const startMs = performance.now();
    const seconds = frame.timestamp / 1e6;
    const people = await tracker.next(frame, seconds).finally(() => frame.close());
    sendMessage({ type: "people", people, seconds, elapsedMs: performance.now() - startMs });
  }

  self.onmessage = ({ data }) => trackFrame(data).catch(sendError);
  sendMessage({ type: "ready", card: model.card });
}

startTracking().catch(sendError);
