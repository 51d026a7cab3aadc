import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { stringify } from "yaml";
import { readSafetensors } from "../../../src/formats/safetensors.js";
import { createTempDirectory } from "../../support/temp-directory.js";

const MAIN = join(import.meta.dirname, "../../../dist/cli/main.js");

/** The optimizer is SGD, because Adam would amplify the rounding error of a zero gradient to a whole step. */
export const FLOAT64_RECIPE = {
  device: "cpu",
  precision: "float64",
  optimizer: { name: "sgd", lr: 0.01 },
  schedule: { warmupSteps: 0 },
  select: "last",
};

/** Returns the largest absolute difference between the checkpoints of two runs, over all saved state. */
export async function computeCheckpointDistance(...runs) {
  const [a, b] = await Promise.all(runs.map((run) => readSafetensors(join(run, "checkpoint.safetensors"))));
  const keys = Object.keys(a.tensors).filter((key) => key.startsWith("state/"));
  const computeMaxDifference = (key) =>
    a.tensors[key].data.reduce((max, x, i) => Math.max(max, Math.abs(x - b.tensors[key].data[i])), 0);
  return Math.max(...keys.map(computeMaxDifference));
}

export function writeRecipeFile(recipe) {
  const path = join(createTempDirectory(), "recipe.yaml");
  writeFileSync(path, stringify(recipe));
  return path;
}

/** Starts the CLI, through the command `prefix` if one is given. `ended` resolves to its exit status and output. */
export function startCli(args, { env = {}, cwd = createTempDirectory(), prefix = [] } = {}) {
  const [program, ...programArgs] = [...prefix, process.execPath, MAIN, ...args].map(String);
  const child = spawn(program, programArgs, { cwd, env: { ...process.env, OMP_NUM_THREADS: "1", ...env } });
  const ended = Promise.all([once(child, "close"), text(child.stdout), text(child.stderr)]).then(
    ([[status, signal], stdout, stderr]) => ({ status, signal, stdout, stderr }),
  );
  return { child, cwd, ended };
}

const runProgram = (...args) => spawnSync(args[0], args.slice(1).map(String), { encoding: "utf8" });

export const hasNamespaces = runProgram("unshare", "-n", "ip", "link", "add", "type", "veth").status === 0;

/** Creates two network namespaces joined by a veth pair. Nothing outside them changes, and `close` removes them. */
export async function createNetworkNamespaces() {
  const namespaceOwners = [0, 1].map(() => spawn("unshare", ["-n", "sh", "-c", "echo; exec cat"]));
  await Promise.all(namespaceOwners.map(({ stdout }) => once(stdout, "data")));
  const prefixes = namespaceOwners.map(({ pid }) => ["nsenter", "-n", "-t", pid]);
  const runIp = (rank, args) => runProgram(...prefixes[rank], "ip", ...args.split(" "));
  runIp(0, `link add veth0 type veth peer name veth0 netns ${namespaceOwners[1].pid}`);
  for (const rank of [0, 1]) {
    for (const args of [`addr add 10.7.0.${rank + 1}/24 dev veth0`, "link set veth0 up", "link set lo up"])
      runIp(rank, args);
  }
  const getRankOptions = (rank) => ({
    prefix: prefixes[rank],
    env: { RANK: rank, WORLD_SIZE: 2, MASTER_ADDR: "10.7.0.1", MASTER_PORT: 29500 },
  });
  return { getRankOptions, close: () => namespaceOwners.map(({ stdin }) => stdin.end()) };
}
