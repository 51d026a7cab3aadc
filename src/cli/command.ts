// Connects a commander command to a library function: progress display, signal handling, and text or JSON output.

import { pipeline } from "node:stream/promises";
import { stringifyChunked } from "@discoveryjs/json-ext";
import type { Command, OptionValues } from "commander";
import { exitWithSignal, STOP_SIGNALS } from "../platform/subprocess.js";
import { formatHelpFooter, type HelpFooter } from "./help.js";
import { progressDisplay } from "./progress.js";

interface CommandDefinition<Args extends unknown[], Result> extends HelpFooter {
  /** The command's name and positional arguments, such as "train <task>". */
  readonly usage: string;
  readonly description: string;
  /** Receives the positional arguments, followed by the options. The library function validates their values. */
  readonly handler: (...args: Args) => Promise<Result>;
  readonly formatResult: (result: NoInfer<Result>) => string;
  /** Whether SIGINT and SIGTERM abort the job so that it can clean up. By default, they end the process immediately. */
  readonly needsGracefulShutdown?: (options: OptionValues) => boolean;
}

/** npx forwards the SIGINT that the terminal has already delivered, so signals within this interval count as one. */
const SIGNAL_DEBOUNCE_MS = 1000;

const shutdownController = new AbortController();

/** Aborted when a graceful shutdown is requested. Its `reason` is the name of the process signal. */
export const shutdownSignal: AbortSignal = shutdownController.signal;

/** Makes the first SIGINT or SIGTERM abort `shutdownSignal`. A second one ends the process immediately. */
function installSignalHandlers(): void {
  let firstSignalMs: number | undefined;
  for (const signalName of STOP_SIGNALS) {
    process.on(signalName, () => {
      firstSignalMs ??= performance.now();
      if (performance.now() - firstSignalMs > SIGNAL_DEBOUNCE_MS) exitWithSignal(signalName);
      shutdownController.abort(signalName);
    });
  }
}

/** Streams the JSON, which may exceed the maximum string length. EPIPE is ignored, for readers such as `head`. */
async function printJson(result: unknown): Promise<void> {
  function* generateChunks(): Generator<string> {
    yield* stringifyChunked(result);
    yield "\n";
  }
  await pipeline(generateChunks, process.stdout, { end: false }).catch((error: NodeJS.ErrnoException) => {
    if (error.code !== "EPIPE") throw error;
  });
}

/** Adds a command that prints the result of its handler as text, or as JSON with `--json`. */
export function addCommand<Args extends unknown[], Result>(
  program: Command,
  definition: CommandDefinition<Args, Result>,
): Command {
  const command = program
    .command(definition.usage)
    .description(definition.description)
    .option("--json", "print the result as one JSON object")
    .addHelpText("after", () => formatHelpFooter(definition));
  return command.action(async () => {
    const { json, ...options } = command.opts();
    if (definition.needsGracefulShutdown?.(options)) installSignalHandlers();
    const args = [...command.processedArgs, { ...options, onEvent: progressDisplay.show, signal: shutdownSignal }];
    const result = await definition.handler(...(args as Args));
    progressDisplay.clear();
    if (json) await printJson(result);
    else console.log(definition.formatResult(result));
  });
}
