// Only types are imported from card.ts, because its schemas would double the size of the browser bundle.
import type { ModelCard } from "./card.js";
import type { Shape } from "./ndarray.js";

/** The channel count of each gait modality. A skeleton adds a limb heatmap and a joint heatmap to the silhouette. */
export const MODALITY_CHANNELS = { silhouette: 1, "skeleton+silhouette": 3 } as const;

/** The input of a model, tagged by what one sample is. `shape` is that of a uint8 sample, [H, W, C] or [T, H, W, C]. */
export type InputSpec = { readonly shape: Shape } & (
  | { readonly kind: "image"; readonly frameCount?: undefined }
  | { readonly kind: "clip" | "silhouettes"; readonly frameCount: number }
  | { readonly kind: "keypoints"; readonly frameCount: number; readonly jointCount: number }
);

export function getInputSpec({ task, input }: ModelCard): InputSpec {
  const { height, width } = input;
  if (task === "pose") return { kind: "image", shape: [height, width, 3] };
  const { frames: frameCount } = input;
  if (task === "gait") {
    return { kind: "silhouettes", frameCount, shape: [frameCount, height, width, MODALITY_CHANNELS[input.modality]] };
  }
  const shape = [frameCount, height, width, input.mean.length];
  if (input.stream === "keypoints") return { kind: "keypoints", frameCount, jointCount: width, shape };
  return { kind: "clip", frameCount, shape };
}

/** Formats the size of one frame of a model's input, such as "256x192" or "17 keypoints". */
export function formatInputSpec(card: ModelCard): string {
  const spec = getInputSpec(card);
  return spec.kind === "keypoints" ? `${spec.jointCount} keypoints` : `${card.input.height}x${card.input.width}`;
}
