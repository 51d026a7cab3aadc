import { type Embedding, type GaitModel, type Segmenter, UserError } from "../runtime/browser/index.js";
import { computeMaskSize } from "../runtime/detection/segmenter.js";
import { GAIT_FRAME_RATE } from "../runtime/gait/extraction.js";
import { getElement } from "./dom.js";
import { GalleryView } from "./gallery-view.js";
import type { Panel, TaskController } from "./panel.js";
import { captureCameraClips, getVideoSize, type InputSource, video } from "./viewport.js";

/** Five seconds are enough for a person to cross the camera's field of view. */
const CAMERA_CLIP = { frameRate: GAIT_FRAME_RATE, frameCount: 5 * GAIT_FRAME_RATE };

/** The gait sequence that the panel shows, and that "Enroll" adds. */
interface CapturedSequence {
  readonly embedding: Embedding;
  /** Says where the sequence came from, such as "from walk.mp4". */
  readonly origin: string;
  enrolledAs?: string;
}

/** `storageKey` identifies the model's gallery in session storage. */
export async function createGaitController(
  model: GaitModel,
  panel: Panel,
  { storageKey, segmenter }: { storageKey: string; segmenter?: Segmenter },
): Promise<TaskController> {
  const section = panel.addSection("#gallery");
  const nameInput = getElement<HTMLInputElement>("[name=person]", section);
  const enrollButton = getElement<HTMLButtonElement>("[type=submit]", section);
  const gallery = await model.gallery();
  const galleryView = new GalleryView(section, gallery, storageKey, () => showSequence(sequence));
  let sequence: CapturedSequence | undefined;
  await galleryView.restore();

  function showSequence(newSequence: CapturedSequence | undefined): void {
    sequence = newSequence;
    // A sequence belongs to one person, so it can be enrolled again only after that person is removed.
    enrollButton.disabled = !sequence || gallery.people.some(({ person }) => person === sequence?.enrolledAs);
    if (!sequence) return;
    const { embedding, origin } = sequence;
    const { person, candidates } = gallery.identify(embedding);
    const maxDistance = Math.max(...candidates.map(({ distance }) => distance), model.card.threshold?.distance ?? 0);
    const rows = candidates.map(({ person: name, distance }) => ({
      name,
      value: distance.toFixed(2),
      fraction: maxDistance > 0 ? 1 - distance / maxDistance : 1,
    }));
    const status = `Gait sequence ${origin}. ${rows.length > 0 ? "The nearest people, by distance:" : "The gallery is empty."}`;
    panel.showResult({ status, rows, result: { person, candidates, embedding } });
    panel.setCaption(person ?? "Unknown person");
  }

  getElement("form", section).onsubmit = (event) => {
    event.preventDefault();
    if (!sequence) return;
    sequence.enrolledAs = nameInput.value.trim().normalize();
    gallery.enroll(sequence.enrolledAs, sequence.embedding);
    nameInput.value = "";
    galleryView.commit(`Enrolled ${sequence.enrolledAs}.`);
  };

  async function identifyCameraClips(source: InputSource): Promise<void> {
    const { signal } = source;
    const instruction = segmenter
      ? "Walk in view of the camera."
      : "Keep the camera still, and walk across its field of view.";
    panel.showStatus(instruction);
    for await (const clip of captureCameraClips(source, { ...CAMERA_CLIP, ...computeMaskSize(getVideoSize()) })) {
      try {
        const embedding = await model.embed(clip, { footage: true, segmenter, signal });
        signal.throwIfAborted();
        panel.showSpeed(clip.length);
        showSequence({ embedding, origin: `captured at ${new Date().toLocaleTimeString()}` });
      } catch (error) {
        if (!(error instanceof UserError) || signal.aborted) throw error;
        // The previous sequence is kept with its time, so that the user can walk back and enroll it.
        panel.setCaption("");
        if (!sequence) panel.showStatus(`No gait sequence yet. ${instruction}`);
      }
    }
  }

  return async (source) => {
    const { signal } = source;
    signal.addEventListener("abort", () => showSequence(undefined));
    if (source.kind === "camera") return identifyCameraClips(source);
    const embedding = await (source.kind === "video"
      ? model.embed(source.file, { segmenter, signal, onProgress: (fraction) => panel.showProgress(fraction) })
      : model.embed(source.files, { signal }));
    signal.throwIfAborted();
    panel.showSpeed(source.kind === "video" ? video.duration * GAIT_FRAME_RATE : source.files.length);
    showSequence({ embedding, origin: `from ${source.kind === "video" ? source.file.name : "these silhouettes"}` });
  };
}
