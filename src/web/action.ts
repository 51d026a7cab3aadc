import { getClipSpan } from "../runtime/action/clips.js";
import type { ActionModel, Activity, TimedImage } from "../runtime/browser/index.js";
import type { Panel, TaskController } from "./panel.js";
import { TimelineView } from "./timeline-view.js";
import { type InputSource, iterateFrameTimes, video } from "./viewport.js";

type Prediction = Pick<Activity["timeline"][number], "name" | "score" | "unknown">;

const TOP_CLASS_COUNT = 5;
const LIVE_TIMELINE_SECONDS = 30;
const LIVE_INTERVAL_SECONDS = 1;
const UNKNOWN_LABEL = "unknown";

function formatPercent(score: number): string {
  return `${(100 * score).toFixed(0)}%`;
}

function getLabel({ name, unknown }: Prediction): string {
  return unknown ? UNKNOWN_LABEL : name;
}

async function* iterateCameraFrames(source: InputSource): AsyncGenerator<TimedImage<HTMLVideoElement>> {
  for await (const { seconds } of iterateFrameTimes(source)) yield { image: video, seconds };
}

export function createActionController(model: ActionModel, panel: Panel): TaskController {
  const { input, classes: classNames } = model.card;
  const timelineView = new TimelineView(panel.addSection("#timeline"), classNames);

  function showCaption(prediction: Prediction): void {
    panel.setCaption(prediction.unknown ? UNKNOWN_LABEL : `${prediction.name} ${formatPercent(prediction.score)}`);
  }

  function showClasses(result: Pick<Activity, "classes" | "unknown">, status: string): void {
    const topClasses = result.classes.slice(0, TOP_CLASS_COUNT);
    const rows = topClasses.map(({ name, score }) => ({ name, value: formatPercent(score), fraction: score }));
    panel.showResult({ status, rows, result });
    showCaption({ ...topClasses[0], unknown: result.unknown });
  }

  async function classifyCamera(source: InputSource): Promise<void> {
    const frameCount = getClipSpan(input);
    const windowSeconds = frameCount / input.frameRate;
    // An RGB model is slow enough to stall the camera, so its windows do not overlap.
    const interval = input.stream === "keypoints" ? Math.min(LIVE_INTERVAL_SECONDS, windowSeconds) : windowSeconds;
    for await (const window of model.classifyWindows(iterateCameraFrames(source), { interval })) {
      source.signal.throwIfAborted();
      showClasses(window, `In the last ${windowSeconds.toFixed(1)} s:`);
      panel.showSpeed(frameCount);
      timelineView.append(getLabel(window), window.end);
      timelineView.render(LIVE_TIMELINE_SECONDS);
    }
  }

  return async (source) => {
    const { signal } = source;
    signal.addEventListener("abort", () => timelineView.reset());
    if (source.kind === "camera") return classifyCamera(source);

    const clip = source.kind === "video" ? source.file : source.files;
    const activity = await model.classify(clip, { signal, onProgress: (fraction) => panel.showProgress(fraction) });
    signal.throwIfAborted();
    const { timeline } = activity;
    const lastWindow = timeline[timeline.length - 1];
    showClasses(activity, source.kind === "video" ? "In the whole video:" : "In these frames:");
    panel.showSpeed(lastWindow.end * input.frameRate);
    for (const window of timeline) timelineView.append(getLabel(window), window.end);
    timelineView.render();
    if (source.kind !== "video") return;
    const showCurrentWindow = (): void => {
      showCaption(timeline.find(({ end }) => video.currentTime < end) ?? lastWindow);
      timelineView.setPlayhead(video.currentTime / lastWindow.end);
    };
    video.addEventListener("timeupdate", showCurrentWindow, { signal });
  };
}
