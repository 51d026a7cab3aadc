import type { Graph, Node } from "../../../graph/graph.js";
import { add, extentOf, relu, resize } from "../../../graph/layers.js";
import { buildMobileNetStages } from "../../../models/mobilenet.js";
import { convNorm, getSequentialKeys } from "../../../models/resnet.js";
import { heatmapHead, heatmapOutputs } from "./head.js";

/** One top-down step of the feature pyramid: upsamples `coarse` to the size of `fine`, and merges the two. */
function decoderBlock(coarse: Node, fine: Node, key: string, channelCount: number): Node {
  const upsampled = resize(convNorm(coarse, getSequentialKeys(`${key}.coarse`), channelCount), extentOf(fine));
  const merged = relu(add(convNorm(fine, getSequentialKeys(`${key}.fine`), channelCount), upsampled));
  return relu(convNorm(merged, getSequentialKeys(`${key}.blend`), channelCount, { kernel: 3 }));
}

/** Builds MobileNetV2 (Sandler et al., CVPR 2018) with timm's weight keys, and a feature pyramid up to stride 4. */
export function buildMobileNetPose(image: Node, jointCount: number): Graph {
  const [stride4, stride8, , stride16, stride32] = buildMobileNetStages(image);
  let features = decoderBlock(stride32, stride16, "decoder.0", 96);
  features = decoderBlock(features, stride8, "decoder.1", 64);
  features = decoderBlock(features, stride4, "decoder.2", 32);
  return heatmapOutputs([{ features, heatmaps: heatmapHead(features, "final_layer", jointCount) }]);
}
