import { SYMBOLIC } from "../../src/graph/graph.js";
import * as nn from "../../src/graph/layers.js";
import { concat, reduce, reshape, slice } from "../../src/graph/layers.js";
import { createTestActionCard, createTestModel, createTestPoseCard } from "./models.js";

const SIZE = { height: 13, width: 18 };

/** Builders of models with layers and options that no named architecture uses. */
export const CUSTOM_MODELS = {
  images() {
    const x = nn.conv(nn.input(3, 13, 18), "stem", 8, { kernel: 4, stride: 2, padding: "same" });
    const grouped = nn.conv(nn.relu(x), "grouped", 8, { kernel: 3, groups: 4 });
    const gated = nn.multiply(nn.sigmoid(x), nn.averagePool(grouped, { kernel: 3, stride: 1, padding: 1 }));
    const resized = nn.resize(nn.dropout(nn.subtract(gated, x), "dropout", 0.5), [10, 11]);
    const transposed = nn.conv(nn.resize(x, [10, 11], "bilinear"), "wide", 4, {
      kernel: 3,
      groups: 2,
      transposed: true,
    });
    const concatenated = nn.relu(nn.batchNorm(concat([resized, nn.batchNorm(transposed, "wide.norm")], 1), "norm"));
    return createTestModel(createTestPoseCard("custom", SIZE), { heatmaps: nn.conv(concatenated, "head", 3) });
  },
  clips() {
    const x = nn.relu(nn.conv(nn.input(3, SYMBOLIC, 13, 18), "stem", 8, { kernel: 3, framewise: true }));
    const temporal = nn.conv(x, "time", 8, { kernel: [3, 1, 1], groups: 8 });
    const halves = concat([slice(temporal, 3, 0, 6), slice(x, 3, 6)], 3);
    const strided = nn.conv(concat([halves, x], 2), "whole", 4, { kernel: 3, stride: 2, padding: "same" });
    const pooled = reduce(reshape(reduce(strided, "mean", 2), 4, 63), "max", 2);
    const normalized = reshape(nn.batchNorm(pooled, "norm"), 4, 1);
    return createTestModel(createTestActionCard("custom", SIZE), {
      logits: reshape(nn.conv(normalized, "head", 4), 4),
    });
  },
};
