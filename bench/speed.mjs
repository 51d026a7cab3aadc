// Times lissom's distillation step and PyTorch's in interleaved rounds, and prints the table of docs/results.md.
//   PYTHON=python npm run bench -- [--rounds 3] [pose gait action]
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { bench, doctor } from "../dist/api/index.js";
import { median, range } from "../dist/core/math.js";
import { formatTable } from "../dist/report/tables.js";

const { values, positionals } = parseArgs({
  options: { rounds: { type: "string", default: "3" } },
  allowPositionals: true,
});
const tasks = positionals.length > 0 ? positionals : ["pose", "gait", "action"];
const [{ precision }] = (await doctor()).devices;

function runPyTorchBaseline(task, mode, job) {
  const args = ["-B", join(import.meta.dirname, "step.py"), task, mode, "--job", job];
  if (precision === "float32") args.push("--float32");
  return JSON.parse(execFileSync(process.env.PYTHON ?? "python3", args, { stdio: ["ignore", "pipe", 2] }));
}

/** Runs the `candidates` in interleaved rounds, and returns the median of each measurement for each. */
async function measureInterleaved(label, candidates) {
  const runs = Object.fromEntries(Object.keys(candidates).map((name) => [name, []]));
  for (const _ of range(Number(values.rounds))) {
    for (const [name, run] of Object.entries(candidates)) {
      runs[name].push(await run());
      console.error(`${label}, ${name}: ${JSON.stringify(runs[name].at(-1))}`);
    }
  }
  const computeMedians = (results) => {
    const medianEntries = ["stepMs", "peakMb", "firstStepSeconds"].map((key) => [
      key,
      median(results.map((result) => result[key])),
    ]);
    return { ...results[0], ...Object.fromEntries(medianEntries) };
  };
  return Object.fromEntries(Object.entries(runs).map(([name, results]) => [name, computeMedians(results)]));
}

const rows = [];
for (const task of tasks) {
  for (const job of ["distill", "student"]) {
    const { tuned, compiled, ...lissomResults } = await measureInterleaved(`${task} ${job}`, {
      tuned: () => runPyTorchBaseline(task, "tuned", job),
      lissom: () => bench(task, { job }),
      compiled: () => runPyTorchBaseline(task, "compiled", job),
      ...(job === "distill" && { float: () => bench(task, { job, teacherPrecision: "float" }) }),
    });
    const best = tuned.stepMs < compiled.stepMs ? tuned : compiled;
    // Where int8 is not the default, both runs of lissom use the same teacher precision and share one row.
    for (const [teacher, result] of new Map(
      Object.values(lissomResults).map((result) => [result.teacherPrecision ?? "stored", result]),
    )) {
      const times = [result, tuned, compiled].map(({ stepMs }) => stepMs.toFixed(0));
      const memory = [result, best].map(({ peakMb }) => peakMb.toFixed(0));
      const ratio = `${(best.stepMs / result.stepMs).toFixed(2)}×`;
      rows.push([task, teacher, ...times, ratio, ...memory, result.firstStepSeconds.toFixed(1)]);
    }
  }
}
const header = [
  "task",
  "teacher",
  "lissom, ms",
  "tuned",
  "compiled",
  "speedup over best",
  "peak MB",
  "best's peak MB",
  "first step, s",
];
console.log(formatTable([header, ...rows]));
