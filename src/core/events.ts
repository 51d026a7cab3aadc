import type { Metrics } from "./metrics.js";

/** An event that a running job emits to its caller. A "note" is a log message. */
export type JobEvent =
  | { readonly type: "note"; readonly text: string }
  | {
      readonly type: "progress";
      /** The stage that `done` and `total` refer to, such as "Training". */
      readonly label: string;
      readonly done: number;
      readonly total: number;
      readonly loss?: number;
    }
  | {
      readonly type: "validation";
      readonly student: string;
      readonly step: number;
      /** The name of the primary metric among `metrics`. */
      readonly metric: string;
      readonly metrics: Metrics;
    };

export type JobEventListener = (event: JobEvent) => void;

export function createNoteEvent(text: string): JobEvent {
  return { type: "note", text };
}

/** Wraps `onEvent` so that it receives each distinct note only once. */
export function deduplicateNotes(onEvent: JobEventListener): JobEventListener {
  const emittedTexts = new Set<string>();
  return (event) => {
    if (event.type !== "note" || !emittedTexts.has(event.text)) onEvent(event);
    if (event.type === "note") emittedTexts.add(event.text);
  };
}

/** Wraps `onEvent` so that it receives no notes, for a repeated operation whose notes were already emitted. */
export function suppressNotes(onEvent: JobEventListener): JobEventListener {
  return (event) => (event.type === "note" ? undefined : onEvent(event));
}
