import type { Graph, Node } from "../../../graph/graph.js";
import { relu } from "../../../graph/layers.js";
import { buildResnetStages, convNorm, type ResnetDepth } from "../../../models/resnet.js";
import { heatmapHead, heatmapOutputs } from "./head.js";

const DECONV_OPTIONS = { kernel: 4, stride: 2, padding: 1, transposed: true, init: { normal: 0.001 } };

/** Builds SimpleBaseline (Xiao, Wu and Wei, ECCV 2018): a ResNet followed by three transposed convolutions. */
export function buildSimpleBaseline(image: Node, jointCount: number, depth: ResnetDepth): Graph {
  const features = [0, 3, 6].reduce(
    (x, i) => relu(convNorm(x, [`deconv_layers.${i}`, `deconv_layers.${i + 1}`], 256, DECONV_OPTIONS)),
    buildResnetStages(image, depth)[3],
  );
  return heatmapOutputs([{ features, heatmaps: heatmapHead(features, "final_layer", jointCount) }]);
}
