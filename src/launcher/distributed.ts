import { createSocket } from "node:dgram";
import { lookup } from "node:dns/promises";
import { once } from "node:events";
import { mkdtempDisposable } from "node:fs/promises";
import { availableParallelism, tmpdir } from "node:os";
import { join } from "node:path";
import { isatty } from "node:tty";
import * as z from "zod";
import { UserError } from "../core/errors.js";
import { range } from "../core/math.js";
import { validateWithSchema } from "../core/validate.js";
import type { RendezvousConfig } from "../torch/process-group.js";

/** `NodeJS.ProcessEnv` would make the package's type declarations depend on @types/node. */
type Environment = Readonly<Record<string, string | undefined>>;

const LOOPBACK_ADDRESS = "127.0.0.1";

const isLoopback = (address: string): boolean => address.startsWith("127.") || address === "::1";

/** Describes this command as one of several copies that a job scheduler or a user started for the same job. */
interface Cluster {
  readonly rank: number;
  /** The number of copies. */
  readonly size: number;
  /** The address at which rank 0 listens. */
  readonly host: string;
  readonly port: number;
  /** The address of this machine's network interface that routes to `host`. */
  readonly address: string;
}

const requiredVariable = z.string("it must be set too");
const integerVariable = requiredVariable.regex(/^\d+$/, "expected a whole number").transform(Number);
const clusterEnvironmentSchema = z
  .object({
    RANK: integerVariable,
    WORLD_SIZE: integerVariable.pipe(z.int().positive()),
    MASTER_ADDR: requiredVariable.min(1),
    MASTER_PORT: integerVariable.pipe(z.int().min(1).max(65535)),
  })
  .refine(({ RANK, WORLD_SIZE }) => RANK < WORLD_SIZE, { path: ["RANK"], error: "it must be less than WORLD_SIZE" });

/**
 * Converts the variables of a Slurm job step to those of torchrun. Only srun sets the step variables, whereas the job
 * variables are also set for a command that a batch script runs once.
 */
function convertSlurmEnvironment(env: Environment, hasTerminal: boolean): Environment {
  // `srun --pty bash` gives one task a shell. The tasks of an srun inside that shell inherit its variables, but no terminal.
  if (!env.SLURM_STEP_NUM_TASKS || (env.SLURM_PTY_PORT && hasTerminal)) return {};
  // The first node of "gpu[03-05,09],big1" is gpu03.
  const firstNode = env.SLURM_STEP_NODELIST?.replace(/\[(\d+)[^\]]*\]/g, "$1").split(",")[0];
  return {
    RANK: env.SLURM_PROCID,
    WORLD_SIZE: env.SLURM_STEP_NUM_TASKS,
    MASTER_ADDR: firstNode,
    // Jobs that share a node need distinct ports.
    MASTER_PORT: String(20_000 + ((Number(env.SLURM_JOB_ID) * 10 + Number(env.SLURM_STEP_ID ?? 0)) % 10_000)),
  };
}

/** Resolves `hostName` and the local address that routes to it. Connecting a UDP socket sends no packets. */
async function resolveRoute(hostName: string): Promise<Pick<Cluster, "host" | "address">> {
  const { address: host, family } = await lookup(hostName);
  await using socket = createSocket(family === 6 ? "udp6" : "udp4");
  socket.connect(9, host);
  await once(socket, "connect");
  return { host, address: isLoopback(host) ? host : socket.address().address };
}

/** Reads the torchrun or Slurm variables of `env`. Returns undefined if this command is the only copy. */
export async function findCluster(
  env: Environment,
  hasTerminal = [0, 1, 2].some(isatty),
): Promise<Cluster | undefined> {
  const variables: Environment = { MASTER_PORT: "29500", ...convertSlurmEnvironment(env, hasTerminal), ...env };
  if (!variables.WORLD_SIZE || variables.WORLD_SIZE === "1") return undefined;
  const { RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT } = validateWithSchema(
    clusterEnvironmentSchema,
    variables,
    "The environment",
  );
  const nodeCount = Number(env.SLURM_STEP_NUM_NODES);
  const isSingleNode = nodeCount === 1 || Number(env.LOCAL_WORLD_SIZE) === WORLD_SIZE;
  const hostName = isSingleNode ? LOOPBACK_ADDRESS : MASTER_ADDR;
  const route = await resolveRoute(hostName).catch((error: Error) => {
    throw new UserError(
      `MASTER_ADDR: ${hostName} cannot be reached (${error.message}). Set it to the address of rank 0's machine.`,
    );
  });
  if (nodeCount > 1 && isLoopback(route.host)) {
    throw new UserError(
      `${hostName} resolves to the loopback address ${route.host}, which no other machine can reach. Set MASTER_ADDR to its network address.`,
    );
  }
  // torchrun's agent listens on MASTER_PORT itself.
  const port = env.TORCHELASTIC_USE_AGENT_STORE === "True" ? MASTER_PORT + 1 : MASTER_PORT;
  return { rank: RANK, size: WORLD_SIZE, port, ...route };
}

export interface ParallelOptions {
  /** The number of data-parallel processes on this machine. With GPUs, each process uses one GPU. */
  readonly processes?: number;
}

/** The worker processes that this command starts for a distributed job. */
interface LocalRanks extends AsyncDisposable {
  /** One config for each local rank. */
  readonly rendezvousConfigs: readonly RendezvousConfig[];
  /** Default environment variables for the workers. */
  readonly env: Readonly<Record<string, string>>;
}

const parallelOptionsSchema = z.object({ processes: z.int().min(1).max(256).default(1) });

/** Assigns a rank to each local process. Returns undefined for a job with a world size of 1. */
export async function planRanks(options: ParallelOptions): Promise<LocalRanks | undefined> {
  const { processes } = validateWithSchema(parallelOptionsSchema, { processes: options.processes }, "Options");
  const cluster = await findCluster(process.env);
  if (!cluster && processes === 1) return undefined;
  const threadCount = Math.max(1, Math.floor(availableParallelism() / processes));
  const isSingleNode = isLoopback(cluster?.address ?? LOOPBACK_ADDRESS);
  const env = { OMP_NUM_THREADS: String(threadCount), ...(isSingleNode && { NCCL_SOCKET_IFNAME: "lo" }) };
  if (cluster) {
    const rendezvousConfigs = range(processes).map((localRank) => ({
      ...cluster,
      rank: cluster.rank * processes + localRank,
      size: cluster.size * processes,
    }));
    return { rendezvousConfigs, env, async [Symbol.asyncDispose]() {} };
  }
  const directory = await mkdtempDisposable(join(tmpdir(), "lissom-ranks-"));
  const file = join(directory.path, "store");
  const rendezvousConfigs = range(processes).map((rank) => ({
    rank,
    size: processes,
    address: LOOPBACK_ADDRESS,
    file,
  }));
  return { rendezvousConfigs, env, [Symbol.asyncDispose]: () => directory.remove() };
}
