import { describe, expect, test } from "vitest";
import { range } from "../../src/core/math.js";
import { listNodes } from "../../src/graph/graph.js";
import { lowerWindowTo2d } from "../../src/graph/window.js";
import { computeModelSize } from "../../src/models/model-size.js";
import { ACTION_DEFAULTS, PRETRAINED_DEFAULTS, resolveClipInput } from "../../src/tasks/action/defaults.js";
import { TSM_MOBILENET } from "../../src/tasks/action/models/registry.js";
import { createGaitCard, GAIT_DEFAULTS } from "../../src/tasks/gait/defaults.js";
import { buildGraph } from "../../src/tasks/model-loading.js";
import { EDGE_MODEL, POSE_DEFAULTS } from "../../src/tasks/pose/defaults.js";

function createActionCard(architecture, clip) {
  return { task: "action", architecture, classes: range(400), input: resolveClipInput(architecture, {}, clip) };
}

const CARD_FACTORIES = {
  pose(device) {
    const input = { width: POSE_DEFAULTS[device].edgeInputSize, height: POSE_DEFAULTS[device].edgeInputSize };
    return { task: "pose", architecture: EDGE_MODEL, skeleton: { joints: range(17) }, input };
  },
  gait: (device) => createGaitCard(GAIT_DEFAULTS[device].model, 100, 30, "silhouette"),
  "RGB action": (device) => createActionCard(TSM_MOBILENET, PRETRAINED_DEFAULTS[device].clip),
  "flow action": (device) => createActionCard(ACTION_DEFAULTS[device].model, ACTION_DEFAULTS[device].edgeClip),
};

describe.each(["cpu", "gpu"])("on a %s", (device) => {
  test.each(Object.keys(CARD_FACTORIES))(
    "the default %s student has under 1 GMAC and lowers to 2D operators only",
    (task) => {
      const card = CARD_FACTORIES[task](device);
      const graph = buildGraph(card);
      expect(computeModelSize({ card, graph }).gmacs).toBeLessThan(1);
      const windows = listNodes(graph).filter((node) => "kernel" in node);
      expect(new Set(windows.map((window) => lowerWindowTo2d(window).kernel.length))).toEqual(new Set([2]));
    },
  );
});
