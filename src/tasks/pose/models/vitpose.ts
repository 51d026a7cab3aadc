import type { Graph, Node } from "../../../graph/graph.js";
import { conv, extentOf, relu, resize } from "../../../graph/layers.js";
import { convNorm } from "../../../models/resnet.js";
import { buildVitBackbone, VIT_INIT, type VitConfig } from "../../../models/vit.js";
import { HEAD_INIT, heatmapHead, heatmapOutputs } from "./head.js";

/** Builds ViTPose (Xu et al., NeurIPS 2022) with its classic decoder, and the transformers library's weight keys. */
export function buildVitPose(image: Node, jointCount: number, config: VitConfig): Graph {
  const deconvOptions = { kernel: 4, stride: 2, padding: 1, transposed: true, init: VIT_INIT };
  const features = [1, 2].reduce(
    (x, i) => relu(convNorm(x, [`head.deconv${i}`, `head.batchnorm${i}`], 256, deconvOptions)),
    buildVitBackbone(image, config),
  );
  return heatmapOutputs([{ features, heatmaps: heatmapHead(features, "head.conv", jointCount) }]);
}

/** Builds ViTPose with its simple decoder: a 4× bilinear upsampling and one convolution. */
export function buildSimpleVitPose(image: Node, jointCount: number, config: VitConfig): Graph {
  const features = relu(buildVitBackbone(image, config));
  const heatmapSize = extentOf(features).map((size) => 4 * size);
  const upsampled = resize(features, heatmapSize, "bilinear");
  const heatmaps = conv(upsampled, "head.conv", jointCount, { kernel: 3, init: HEAD_INIT });
  return heatmapOutputs([{ features, heatmaps }]);
}
