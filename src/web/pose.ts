import { compareNatural } from "../core/collections.js";
import { type Size, scaleToShortSide } from "../core/geometry.js";
import { type Detector, drawPeople, type Person, type PoseModel, RepetitionCounter } from "../runtime/browser/index.js";
import { listAngles } from "../runtime/pose/angles.js";
import { describeEmptyOverlay } from "../runtime/pose/overlay.js";
import { normalizeJointName } from "../runtime/pose/skeleton.js";
import type { Panel, TaskController } from "./panel.js";
import { formatAngleName, RepetitionView } from "./repetition-view.js";
import { getVideoSize, type InputSource, image, iterateFrameTimes, video, viewport } from "./viewport.js";

/** The hue rotation between the overlays of consecutive models. */
const HUE_STEP_DEGREES = 100;
/** The overlay has its own resolution, so that it is sharp over a small video. */
const OVERLAY_SHORT_SIDE = 720;
/** A smaller step back in time is jitter between the video's clocks, and not a seek. */
const MIN_SEEK_SECONDS = 0.2;

/** Returns a key such as "elbow left", which sorts next to "elbow right". */
function getJointSortKey(joint: string): string {
  return normalizeJointName(joint).replace(/(left|right) (.*)/, "$2 $1");
}

export function createPoseController(model: PoseModel, panel: Panel, detector?: Detector): TaskController {
  const { skeleton } = model.card;
  const hue = `${HUE_STEP_DEGREES * viewport.querySelectorAll("canvas").length}deg`;
  const overlay = viewport.appendChild(document.createElement("canvas"));
  const context = overlay.getContext("2d") as CanvasRenderingContext2D;
  for (const { style } of [overlay, panel.element]) style.setProperty("--hue", hue);
  const angleNames = listAngles(skeleton.joints)
    .map(({ name }) => name)
    .sort((a, b) => compareNatural(getJointSortKey(a), getJointSortKey(b)));
  const repetitionView = new RepetitionView(panel.addSection("#repetitions", ".status"), angleNames);

  function drawOverlay(source: InputSource, people: readonly Person<string>[], imageSize: Size): void {
    const { width, height } = scaleToShortSide(imageSize, OVERLAY_SHORT_SIDE);
    if (overlay.width !== width || overlay.height !== height) Object.assign(overlay, { width, height });
    context.reset();
    const angles = source.kind !== "images" && [repetitionView.angleName];
    drawPeople(context, people, {
      skeleton,
      imageSize,
      angles,
      boxes: Boolean(detector),
      mirror: source.kind === "camera",
    });
  }

  /** Lists the angles of `mainPerson`. Every angle keeps its row, so that the layout is stable from frame to frame. */
  function showPeople(people: readonly Person<string>[], mainPerson?: Person<string>, statusSuffix = ""): void {
    const rows = angleNames.map((name) => {
      const degrees = mainPerson?.angles[name];
      const value = degrees === undefined ? "–" : `${degrees.toFixed(0)}°`;
      return { name: formatAngleName(name), value, fraction: (degrees ?? 0) / 180 };
    });
    const status = describeEmptyOverlay(people) ?? (people.length === 1 ? "One person." : `${people.length} people.`);
    panel.showResult({ status: status + statusSuffix, rows, result: people });
    panel.showSpeed(1);
  }

  async function trackVideo(source: InputSource): Promise<void> {
    const tracker = model.track<string>({ detector });
    let counter = new RepetitionCounter<string>();
    let previousSeconds = 0;
    let mainPersonId: number | undefined;
    for await (const frameTime of iterateFrameTimes(source)) {
      // A replay or a backward seek counts from zero, so that no repetition is counted twice.
      if (frameTime.seconds < previousSeconds - MIN_SEEK_SECONDS) {
        counter = new RepetitionCounter<string>();
        repetitionView.reset();
        previousSeconds = 0;
      }
      const seconds = Math.max(frameTime.seconds, previousSeconds);
      previousSeconds = seconds;
      const people = await tracker.next(video, seconds);
      source.signal.throwIfAborted();
      const mainPerson = people.find(({ id }) => id === mainPersonId) ?? people.at(0);
      mainPersonId = mainPerson?.id ?? mainPersonId;
      const repetitions = [...counter.next(mainPerson, seconds), ...(frameTime.isLast ? counter.finish() : [])];
      repetitionView.addFrame(seconds, mainPerson, repetitions);
      drawOverlay(source, people, getVideoSize());
      showPeople(
        people,
        mainPerson,
        people.length > 1 ? ` The angles and repetitions are those of ${mainPersonId}.` : "",
      );
    }
  }

  return async (source) => {
    source.signal.addEventListener("abort", () => {
      context.reset();
      repetitionView.reset();
    });
    if (source.kind !== "images") return trackVideo(source);
    const [file, ...otherFiles] = source.files;
    const people = await model.estimate<string>(file, { detector });
    source.signal.throwIfAborted();
    drawOverlay(source, people, { width: image.naturalWidth, height: image.naturalHeight });
    showPeople(people, people.at(0), otherFiles.length > 0 ? ` Only the first image, ${file.name}, is used.` : "");
  };
}
