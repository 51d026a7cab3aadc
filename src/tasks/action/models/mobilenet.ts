import type { Graph, Node } from "../../../graph/graph.js";
import { channelsOf, concat, shiftFrames, slice } from "../../../graph/layers.js";
import { buildMobileNetStages, buildMobileNetTop } from "../../../models/mobilenet.js";
import { buildClipHead } from "./head.js";

/** Replaces an eighth of the channels with those of the previous frame, so that no frame depends on a later one. */
function shiftCausally(x: Node): Node {
  const unshiftedCount = channelsOf(x) - (channelsOf(x) >> 3);
  return concat([slice(x, 1, 0, unshiftedCount), shiftFrames(slice(x, 1, unshiftedCount), 1)], 1);
}

/** Builds MobileNetV2 with the online temporal shift module (TSM; Lin et al., ICCV 2019) in each residual block. */
export function buildTsmMobileNet(clips: Node, classCount: number): Graph {
  const [, stride8, , stride16, stride32] = buildMobileNetStages(clips, shiftCausally);
  return buildClipHead([stride8, stride16, buildMobileNetTop(stride32)], classCount);
}
