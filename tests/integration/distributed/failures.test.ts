import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { resume, train } from "../../../dist/api/index.js";
import { findProgram } from "../../../src/platform/subprocess.js";
import { writeSyntheticActionDataset } from "../../../src/tasks/action/demo/synthetic.js";
import { readLog } from "../../support/cli.js";
import { createSyntheticPoseDirectory } from "../../support/runs.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import { computeCheckpointDistance, FLOAT64_RECIPE, startCli, writeRecipeFile } from "./support.js";

const data = createTempDirectory();
await writeSyntheticActionDataset(data, { train: 6, validation: 0, test: 1 }, { size: 48, frames: 2 });
const model = { model: "edgenet-w4", size: 48, frames: 2, stride: 1 };
// At a higher learning rate, training would amplify rounding errors beyond the tolerance.
const optimizer = { name: "sgd", lr: 1e-4 };
const options = { ...FLOAT64_RECIPE, optimizer, ...model, data, batch: 5, holdOut: 0, steps: 24, validateEvery: 2 };

/** Starts two ranks of the command `args`, as a job scheduler would. */
async function startTwoRanks(args) {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const env = { WORLD_SIZE: 2, MASTER_ADDR: "127.0.0.1", MASTER_PORT: server.address().port };
  await once(server.close(), "close");
  return [0, 1].map((RANK) => startCli(args, { env: { ...env, RANK } }));
}

const listWorkerPids = ({ child: { pid } }) =>
  readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").trim().split(" ");

/** Returns the addresses that the processes `pids` listen on. */
function listListeningAddresses(pids) {
  const lines = execFileSync("ss", ["-Hltnp"], { encoding: "utf8" }).split("\n");
  const matchingLines = lines.filter((line) => pids.some((pid) => line.includes(`pid=${pid},`)));
  return [...new Set(matchingLines.map((line) => line.split(/\s+/)[3].replace(/:\d+$/, "")))];
}

test.skipIf(!findProgram("ss"))(
  "a run resumes exactly after a killed rank, a signal and a change of world size",
  async () => {
    const out = createTempDirectory();
    const readLastStep = () => (existsSync(join(out, "checkpoint.safetensors")) && readLog(out).at(-1).step) || 0;
    const waitUntilAfterStep = (step) => vi.waitUntil(() => readLastStep() > step, { timeout: 120_000, interval: 5 });

    const job = startCli(["train", "action", "--recipe", writeRecipeFile(options), "--out", out, "--processes", 2]);
    await waitUntilAfterStep(0);
    const workerPids = listWorkerPids(job);
    expect(listListeningAddresses(workerPids)).toEqual(["127.0.0.1"]);
    process.kill(workerPids[1], "SIGKILL");
    expect(await job.ended).toMatchObject({ status: 1, stderr: expect.stringContaining("Process 1 was killed") });
    expect(existsSync(`/proc/${workerPids[0]}`)).toBe(false);

    const interruptedStep = readLastStep();
    const ranks = await startTwoRanks(["resume", out]);
    await waitUntilAfterStep(interruptedStep);
    expect(listListeningAddresses(ranks.flatMap(listWorkerPids))).toEqual(["127.0.0.1"]);
    ranks[1].child.kill("SIGTERM");
    expect((await ranks[0].ended).stderr).toMatch(/Stopped at step \d+ of 24, with a checkpoint/);
    expect((await ranks[1].ended).signal).toBe("SIGTERM");

    await resume(out);
    expect(
      await computeCheckpointDistance(out, (await train("action", { ...options, out: createTempDirectory() })).out),
    ).toBeLessThan(1e-6);
  },
);

test("every rank reports the error of one rank", async () => {
  const method = join(createTempDirectory(), "faulty.mjs");
  const terms = `({ student }) => { if (process.env.RANK === "1") throw new Error("Injected error."); return { sum: student.logits.sum() }; }`;
  writeFileSync(method, `export default () => ({ outputs: { student: ["logits"], teacher: [] }, terms: ${terms} });`);
  const ranks = await startTwoRanks(["train", "action", "--recipe", writeRecipeFile({ ...options, method })]);
  expect(await Promise.all(ranks.map(({ ended }) => ended))).toMatchObject([
    { status: 1, stderr: expect.stringMatching(/Rank 1 on .*: Injected error\./) },
    { status: 1, stderr: expect.stringContaining("Injected error.") },
  ]);
});

test("a batch that exceeds memory is rejected before the run directory is created", async () => {
  const data = await createSyntheticPoseDirectory({ train: 2, validation: 1, test: 1 });
  const out = join(createTempDirectory(), "run");
  const oversizedOptions = { data, out, device: "cpu", model: "hourglass-1x32", size: 256, batch: 1_000_000, steps: 1 };
  await expect(train("pose", oversizedOptions)).rejects.toThrow(
    /does not fit in .* GB of memory. Pass --batch \d+.*--accumulate \d+/,
  );
  expect(existsSync(out)).toBe(false);
});
