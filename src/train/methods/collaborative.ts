import { mapValues } from "../../core/collections.js";
import { createAuxiliaryNetworks } from "../../distill/auxiliary.js";
import { meanSquaredError, mergeNumbered } from "../../distill/losses/reductions.js";
import { selectOutputs } from "../../graph/graph.js";
import type { Model } from "../../models/model-file.js";
import { total } from "../../torch/functional.js";
import { type Baseline, createLabelLoss } from "./baseline.js";
import { at, createAttentionTransferLoss } from "./feature.js";
import { createLogitAligner } from "./logit.js";

/**
 * Collaborative teaching (Zhao et al.). For each teacher, a peer network of the same architecture trains from scratch on
 * the labels. The student matches the peer's logits and the teacher's attention maps.
 */
export const collaborative: Baseline = {
  defaults: { weight: 1, labelWeight: 1 },
  createLoss(context) {
    const { task, student, teachers, device } = context;
    const alignLogits = createLogitAligner(context);
    // This rejects ONNX teachers, which have no feature maps.
    const attentionLoss = createAttentionTransferLoss(context);
    const peerLosses = teachers.map((teacher) => createLabelLoss({ ...context, student: teacher as Model }));
    const adapters = teachers.map(({ card }) => task.createAdapter(card, student.card, device));
    const peerGraphs = teachers.map(({ graph }, index) =>
      selectOutputs(graph, ["logits", ...peerLosses[index].outputs.student]),
    );
    // "twin" is the name of the peer networks in checkpoints, and of their loss in logs.
    const { networks: peers, parameters, state } = createAuxiliaryNetworks(context, "twin", peerGraphs);
    const adapterConstants = adapters.map((adapter) => adapter.constants ?? {});
    return {
      outputs: { ...attentionLoss.outputs, student: ["logits", ...attentionLoss.outputs.student] },
      parameters,
      state: { ...state, ...mergeNumbered("adapter", adapterConstants) },
      computeLosses(outputs) {
        const { batch, teacherIndex } = outputs;
        const adapter = adapters[teacherIndex];
        const peerOutputs = adapter.alignOutputs(peers[teacherIndex].forward(adapter.getInput(batch), batch.seeds));
        return {
          logits: meanSquaredError(...alignLogits(outputs.student.logits, peerOutputs.logits.detach())),
          ...mapValues(attentionLoss.computeLosses(outputs), (loss) => loss.mul(at.defaults.weight)),
          twin: total(
            Object.values(peerLosses[teacherIndex].terms({ ...outputs, student: peerOutputs, teachers: [] })),
          ),
        };
      },
    };
  },
};
