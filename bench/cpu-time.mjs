// Prints the CPU time of a forward and backward pass in float32, for the build in DIST. Unlike elapsed time, it can
// compare two builds on a busy machine. Run it with each build's own command.
//   OMP_NUM_THREADS=1 lissom run bench/cpu-time.mjs DIST [NAME…]
import { resolve } from "node:path";

const [dist, ...names] = process.argv.slice(2);
const load = (path) => import(resolve(dist, `${path}.js`));
const { Network } = await load("backend/network");
const { median, range } = await load("core/math");
const { initialWeights } = await load("graph/weights");
const { buildGaitModel } = await load("tasks/gait/models/registry");
const { buildPoseModel } = await load("tasks/pose/models/registry");
const { gradients } = await load("torch/autograd");
const { scope } = await load("torch/scope");
const { call } = await load("torch/tensor");

const buildPose = (name, size) => buildPoseModel(name, 16, { width: size, height: size });
const CASES = {
  mobilenetv2: { shape: [16, 3, 128, 128], output: "heatmaps", build: (name) => buildPose(name, 128) },
  "hourglass-4x128": { shape: [2, 3, 256, 256], output: "heatmaps", build: (name) => buildPose(name, 256) },
  gaitbase: { shape: [2, 1, 8, 64, 44], output: "embeddings", build: (name) => buildGaitModel(name, 100) },
};

for (const name of names.length > 0 ? names : Object.keys(CASES)) {
  const { shape, output, build } = CASES[name];
  const graph = build(name);
  using network = Network.load(graph, initialWeights(graph, 0), { device: "cpu", precision: "float32" });
  const timesMs = range(4).map(() =>
    scope(() => {
      const input = call("randn", shape);
      const start = process.cpuUsage();
      const loss = network
        .forward(input, { training: true, outputs: [output] })
        [output].square()
        .mean();
      gradients(loss, Object.values(network.parameters));
      const { user, system } = process.cpuUsage(start);
      return (user + system) / 1000;
    }),
  );
  console.log(`${name}: ${median(timesMs.slice(1)).toFixed(0)} ms`);
}
