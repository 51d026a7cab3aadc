// Times lissom's exports of an hourglass beside torch.onnx.export's, in native ONNX Runtime.
//   PYTHON=python node bench/export.mjs MODEL DATA DIRECTORY
// The exports are written to DIRECTORY, unless they already exist there.
import { execFileSync } from "node:child_process";
import { existsSync, statSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { exportModel } from "../dist/api/index.js";
import { formatExportResult } from "../dist/cli/format.js";
import { progressDisplay } from "../dist/cli/progress.js";
import { median, range } from "../dist/core/math.js";
import { createFloat32Array } from "../dist/core/ndarray.js";
import { createNoiseInput } from "../dist/models/model-size.js";
import { measureMedianMs } from "../dist/platform/timing.js";
import { formatTable } from "../dist/report/tables.js";
import { openSession } from "../dist/runtime/node/session.js";
import { openModel } from "../dist/tasks/model-loading.js";

const ROUND_COUNT = 9;
const ROUND_MS = 150;
const [model, data, outputDirectory] = process.argv.slice(2);
const { card } = await openModel(model);
const { height, width } = card.input;
const files = ["torch", "fp32", "int8"].map((name) => ({ name, path: join(outputDirectory, `${name}.onnx`) }));

for (const { name, path } of files.toReversed().filter(({ path }) => !existsSync(path))) {
  if (name === "torch") {
    const shape = [...card.architecture.match(/\d+/g), card.skeleton.joints.length, height, width].map(String);
    const script = join(import.meta.dirname, "export.py");
    execFileSync(process.env.PYTHON ?? "python3", ["-B", script, path, ...shape], { stdio: ["ignore", 2, 2] });
  } else {
    console.log(
      `${formatExportResult(await exportModel(model, { out: path, precision: name, data, onEvent: progressDisplay.show }))}\n`,
    );
  }
}

const pixels = createNoiseInput(card, 1);
const normalizedInput = createFloat32Array(
  Array.from(pixels.data, (byte) => byte / 64 - 2),
  [1, 3, height, width],
);

/** A session is open only while it is timed, because the threads of an idle one spin-wait. */
async function measureLatencyMs({ name, path }, threads) {
  const session = await openSession(path, { backend: "native", threads });
  const runInference = () => session.run({ [session.inputs[0].name]: name === "torch" ? normalizedInput : pixels });
  await measureMedianMs(runInference, ROUND_MS / 3);
  return measureMedianMs(runInference, ROUND_MS).finally(session.dispose);
}

const rows = [];
for (const threads of new Set([1, availableParallelism()])) {
  const latencies = files.map(() => []);
  for (const _ of range(ROUND_COUNT))
    for (const [i, file] of files.entries()) latencies[i].push(await measureLatencyMs(file, threads));
  for (const [i, { name, path }] of files.entries()) {
    const speedup = median(latencies[i].map((ms, round) => latencies[0][round] / ms));
    rows.push([
      name,
      String(threads),
      ...[statSync(path).size / 1e6, median(latencies[i]), speedup].map((x) => x.toFixed(2)),
    ]);
  }
}
console.log(`${card.architecture} at ${height}x${width}, batch 1\n`);
console.log(formatTable([["file", "threads", "MB", "ms", "speedup over torch"], ...rows]));
