// lissom distill pose --data PATH --teacher MODEL --method examples/feature-loss.ts
import { channelsOf, full, heatmapError, type Method } from "lissom/engine";

/** A heatmap loss on the labels, plus a loss on the teacher's last features through a learned linear projection. */
const featureLoss: Method = ({ student, teachers: [teacher], device }) => {
  const shape = [student, teacher].map(({ graph }) => channelsOf(graph.features));
  const projection = full(shape, 0, { device });
  return {
    outputs: { student: ["heatmaps", "features"], teacher: ["features"] },
    parameters: { projection },
    terms({ student, teachers: [teacherOutputs], batch }) {
      const projectedFeatures = student.features.permute(0, 2, 3, 1).matmul(projection).permute(0, 3, 1, 2);
      return {
        labels: heatmapError(student.heatmaps, batch.target, batch.weight),
        features: projectedFeatures.sub(teacherOutputs.features).square().mean().mul(0.001),
      };
    },
  };
};

export default featureLoss;
