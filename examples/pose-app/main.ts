// An exercise counter. Export a pose model to public/pose.onnx, then run `npm install` and `npm start` here.
import { drawPeople, type PoseCard, type Repetition, RepetitionCounter, type TrackedPerson } from "lissom/runtime/wasm";
import { EXERCISES } from "./exercises.js";
import type { WorkerMessage } from "./worker.js";

function getElement<T extends Element = HTMLElement>(selector: string): T {
  return document.querySelector(selector) as T;
}

const video = getElement<HTMLVideoElement>("video");
const canvas = getElement<HTMLCanvasElement>("canvas");
const context = canvas.getContext("2d") as CanvasRenderingContext2D;
const progressBar = getElement<HTMLProgressElement>("progress");
const exerciseSelect = getElement<HTMLSelectElement>("select");
const cameraButton = getElement<HTMLButtonElement>("#camera");
const worker = new Worker(new URL("./worker.ts", import.meta.url), { type: "module" });

let skeleton: PoseCard["skeleton"];
let exercise = EXERCISES[0];
let counter = new RepetitionCounter();
let isWorkerBusy = false;
/** The newest frame that arrived while the worker was busy. Older ones are dropped, so that latency cannot grow. */
let pendingFrame: VideoFrame | undefined;
let frameCallbackId = 0;
let recentFrameTimes: number[] = [];

function showStatus(text: string): void {
  const status = getElement("#status");
  if (status.textContent !== text) status.textContent = text;
}

function resetCounter(): void {
  exercise = EXERCISES[exerciseSelect.selectedIndex];
  counter = new RepetitionCounter(exercise.thresholds && { angle: exercise.angle, ...exercise.thresholds });
  getElement("output").textContent = "0";
  getElement("ol").replaceChildren();
}

function showRepetition({ start, end, angles }: Repetition): void {
  const list = getElement("ol");
  const count = String(list.children.length + 1);
  const range = angles[exercise.angle];
  const rangeText = range
    ? `${exercise.angle.replace("_", " ")} ${range.min.toFixed(0)}° to ${range.max.toFixed(0)}°`
    : "";
  const item = document.createElement("li");
  for (const textContent of [count, rangeText, `${(end - start).toFixed(1)} s`]) {
    item.append(Object.assign(document.createElement("span"), { textContent }));
  }
  list.prepend(item);
  getElement("output").textContent = count;
}

function showPeople(people: TrackedPerson[], seconds: number): void {
  // The counter needs every frame, including those with nobody in them.
  for (const repetition of counter.next(people.at(0), seconds)) showRepetition(repetition);
  context.reset();
  drawPeople(context, people, { skeleton, angles: [exercise.angle], mirror: true });
  showStatus(people.length > 0 ? "" : "Step back until your whole body is in view.");
  recentFrameTimes = [...recentFrameTimes.filter((time) => time > seconds - 2), seconds];
  getElement("#speed").textContent = `${(recentFrameTimes.length / 2).toFixed(0)} fps`;
}

function sendPendingFrame(): void {
  if (isWorkerBusy || !pendingFrame) return;
  // The frame is transferred, not copied.
  worker.postMessage(pendingFrame, [pendingFrame]);
  pendingFrame = undefined;
  isWorkerBusy = true;
}

function captureFrame(nowMs: number): void {
  frameCallbackId = video.requestVideoFrameCallback(captureFrame);
  pendingFrame?.close();
  pendingFrame = new VideoFrame(video, { timestamp: 1000 * nowMs });
  sendPendingFrame();
}

async function startCamera(): Promise<void> {
  cameraButton.disabled = true;
  try {
    const stream = await navigator.mediaDevices.getUserMedia({
      video: { width: 640, height: 480, facingMode: "user" },
    });
    stream.getVideoTracks()[0].onended = () => stopCamera("The camera was disconnected.");
    video.srcObject = stream;
    await video.play();
    frameCallbackId = video.requestVideoFrameCallback(captureFrame);
    cameraButton.textContent = "Stop camera";
  } catch (error) {
    stopCamera(`The camera cannot be started: ${(error as Error).message}`);
  }
  cameraButton.disabled = false;
}

function stopCamera(status: string): void {
  for (const track of (video.srcObject as MediaStream | null)?.getTracks() ?? []) track.stop();
  video.cancelVideoFrameCallback(frameCallbackId);
  video.srcObject = null;
  pendingFrame?.close();
  pendingFrame = undefined;
  for (const repetition of counter.finish()) showRepetition(repetition);
  context.reset();
  cameraButton.textContent = "Start camera";
  showStatus(status);
}

worker.onmessage = ({ data: message }: MessageEvent<WorkerMessage>) => {
  progressBar.hidden = message.type !== "progress";
  isWorkerBusy = false;
  switch (message.type) {
    case "progress": {
      const { progress } = message;
      if (progress.stage === "download" && progress.totalBytes)
        progressBar.value = progress.loadedBytes / progress.totalBytes;
      else progressBar.removeAttribute("value");
      break;
    }
    case "ready":
      skeleton = message.card.skeleton;
      cameraButton.disabled = false;
      showStatus("Start the camera, and stand where it sees all of you.");
      break;
    case "people":
      sendPendingFrame();
      if (video.srcObject) showPeople(message.people, message.seconds);
      break;
    case "error":
      stopCamera(message.message);
  }
};

// The size also changes when a phone is rotated.
video.onresize = () => Object.assign(canvas, { width: video.videoWidth, height: video.videoHeight });
exerciseSelect.append(...EXERCISES.map(({ name }) => new Option(name)));
exerciseSelect.onchange = resetCounter;
getElement("#reset").onclick = resetCounter;
cameraButton.onclick = () => (video.srcObject ? stopCamera("The camera is off.") : startCamera());
