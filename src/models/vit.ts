import { UserError } from "../core/errors.js";
import { range } from "../core/math.js";
import type { Node } from "../graph/graph.js";
import { add, addPositionEmbeddings, attention, channelsOf, conv, gelu, layerNorm, linear } from "../graph/layers.js";

export interface VitConfig {
  readonly layerCount: number;
  readonly hiddenSize: number;
  readonly headCount: number;
}

export const VIT_PATCH_SIZE = 16;
export const VIT_NORM_EPSILON = 1e-12;
export const VIT_INIT = { normal: 0.02 };

/** The standard sizes, as they are spelled in a model name: `${layerCount}x${hiddenSize}-h${headCount}`. */
export const VIT_SIZES = { small: "12x384-h12", base: "12x768-h12", large: "24x1024-h16", huge: "32x1280-h16" };

/** A pre-norm transformer encoder layer: multi-head self-attention, then an MLP, each with a residual connection. */
function transformerBlock(x: Node, key: string, headCount: number): Node {
  const hiddenSize = channelsOf(x);
  const options = { init: VIT_INIT };
  const attentionInput = layerNorm(x, `${key}.layernorm_before`, VIT_NORM_EPSILON);
  const qkv = ["query", "key", "value"].map((role) =>
    linear(attentionInput, `${key}.attention.attention.${role}`, hiddenSize, options),
  );
  const attended = add(x, linear(attention(qkv, headCount), `${key}.attention.output.dense`, hiddenSize, options));
  const mlpInput = layerNorm(attended, `${key}.layernorm_after`, VIT_NORM_EPSILON);
  const mlpHidden = gelu(linear(mlpInput, `${key}.mlp.fc1`, 4 * hiddenSize, options));
  return add(attended, linear(mlpHidden, `${key}.mlp.fc2`, hiddenSize, options));
}

/**
 * Builds a Vision Transformer with the weight keys and patch padding of ViTPose in the transformers library.
 * [B, 3, H, W] → [B, hiddenSize, H/16, W/16].
 */
export function buildVitBackbone(image: Node, { layerCount, hiddenSize, headCount }: VitConfig): Node {
  if (hiddenSize % headCount !== 0) {
    throw new UserError(
      `The ViT's hidden size (${hiddenSize}) must be divisible by its head count (${headCount}). Change --model.`,
    );
  }
  const patchOptions = { kernel: VIT_PATCH_SIZE, stride: VIT_PATCH_SIZE, padding: 2, init: VIT_INIT };
  const patches = conv(image, "backbone.embeddings.patch_embeddings.projection", hiddenSize, patchOptions);
  const tokens = addPositionEmbeddings(patches, "backbone.embeddings.position_embeddings", VIT_INIT);
  const encoded = range(layerCount).reduce(
    (x, layerIndex) => transformerBlock(x, `backbone.encoder.layer.${layerIndex}`, headCount),
    tokens,
  );
  return layerNorm(encoded, "backbone.layernorm", VIT_NORM_EPSILON);
}
