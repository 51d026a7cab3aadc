// POSES=poses.jsonl lissom run examples/own-parts.ts OUT [STEPS] [SEEDS]
// Trains a teacher on a custom dataset, then tests whether a custom loss improves a custom student.
import { join } from "node:path";
import { compare, train } from "lissom";

const [out = "runs/own-parts", steps = "2000", seeds = "3"] = process.argv.slice(2);
const resolveExample = (name: string): string => join(import.meta.dirname, name);
const sharedOptions = { data: resolveExample("own-dataset.ts"), size: 64, batch: 8, steps: Number(steps) };

const teacher = await train("pose", { ...sharedOptions, model: "hourglass-1x32", out: join(out, "teacher") });
const { metric, students } = await compare("pose", {
  ...sharedOptions,
  teacher: teacher.model,
  model: resolveExample("tiny-model.ts"),
  method: ["fpd", resolveExample("feature-loss.ts")],
  seeds: Number(seeds),
  out,
});
for (const { name, metrics, verdict } of students) {
  console.log(`${name}: ${metric} ${metrics[metric].toFixed(1)}, ${verdict}`);
}
