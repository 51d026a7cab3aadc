// The entry point of the page that `lissom serve` hosts.
import type { PageManifest, PageModel } from "../core/page-manifest.js";
import { type Backend, loadDetector, loadModel, loadSegmenter } from "../runtime/browser/index.js";
import { createActionController } from "./action.js";
import { getElement, listDroppedFiles, onFilesSelected } from "./dom.js";
import { createGaitController } from "./gait.js";
import { Panel, type TaskController } from "./panel.js";
import { createPoseController } from "./pose.js";
import { type InputSource, resetViewport, showCamera, showFiles, showMessage, video } from "./viewport.js";

const query = new URLSearchParams(location.search);
const loadOptions = {
  backend: (query.get("backend") as Backend) ?? undefined,
  threads: Number(query.get("threads")) || undefined,
  warmUp: true,
};

const manifest: Promise<PageManifest> = fetch("models.json").then((response) => response.json());
const detector = manifest.then(({ detector: url }) => (url ? loadDetector(url, loadOptions) : undefined));
const segmenter = manifest.then(({ segmenter: url }) => (url ? loadSegmenter(url, loadOptions) : undefined));

async function loadController({ url, fingerprint, poseModelUrl }: PageModel, panel: Panel): Promise<TaskController> {
  const model = await loadModel(url, {
    ...loadOptions,
    // This is a second session, so that its inferences do not count towards the pose model's panel.
    poseModel: poseModelUrl ? await loadModel(poseModelUrl, { ...loadOptions, task: "pose" }) : undefined,
    onProgress: (progress) => panel.showLoadProgress(progress),
    onInference: (elapsedMs) => panel.recordInference(elapsedMs),
  });
  panel.showModelInfo(model);
  switch (model.task) {
    case "pose":
      return createPoseController(model, panel, await detector);
    case "gait":
      return createGaitController(model, panel, { storageKey: `gallery-${fingerprint}`, segmenter: await segmenter });
    case "action":
      return createActionController(model, panel);
  }
}

/** Creates a model's panel and controller. An error is shown in that panel, and does not stop the other models. */
async function setUpModel(entry: PageModel): Promise<TaskController> {
  const panel = new Panel(entry.name);
  const showError = ({ message }: Error): undefined => void panel.showStatus(message, "failed");
  const runController = await loadController(entry, panel).catch(showError);
  if (!runController) return async () => {};
  panel.showStatus("Ready.");
  return async (source) => {
    if (source.signal.aborted) return;
    source.signal.addEventListener("abort", () => panel.showStatus("Ready."));
    panel.showStatus("Processing…", "busy");
    await runController(source).catch((error: Error) => source.signal.aborted || showError(error));
  };
}

const controllers = manifest.then(({ models }) => Promise.all(models.map(setUpModel)));
const cameraButton = getElement("#camera");

async function runModels(pendingSource: Promise<InputSource>): Promise<void> {
  try {
    const source = await pendingSource;
    if (source.kind === "camera" && !source.signal.aborted) {
      Object.assign(cameraButton, { textContent: "Stop camera", onclick: () => resetViewport() });
      source.signal.addEventListener("abort", resetCameraButton);
    }
    const { models } = await manifest;
    const runs = (await controllers).map((runController) => runController(source));
    // Pose models follow the playback, and would miss frames while the others read the whole file, so it starts last.
    await Promise.all(runs.filter((_, index) => models[index].task !== "pose"));
    // The viewport reports a failure of playback.
    if (source.kind === "video" && !source.signal.aborted) video.play().catch(() => {});
  } catch (error) {
    resetViewport();
    showMessage((error as Error).message);
  }
}

function resetCameraButton(): void {
  Object.assign(cameraButton, { textContent: "Start camera", onclick: () => runModels(showCamera()) });
}

resetCameraButton();
onFilesSelected(getElement("#files"), (files) => runModels(showFiles(files)));
for (const type of ["dragover", "dragleave", "drop"] as const) {
  addEventListener(type, (event) => {
    event.preventDefault();
    const { dataTransfer } = event;
    // Dragged text and links are not inputs.
    if (!dataTransfer?.types.includes("Files")) return;
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") void runModels(listDroppedFiles(dataTransfer).then(showFiles));
  });
}
