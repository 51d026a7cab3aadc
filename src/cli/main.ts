#!/usr/bin/env node
import { enableCompileCache } from "node:module";
import { CommanderError } from "commander";
import { toUserError, UserError } from "../core/errors.js";
import { exitWithSignal } from "../platform/subprocess.js";
import { shutdownSignal } from "./command.js";
import { progressDisplay } from "./progress.js";

const USER_ERROR_EXIT_CODE = 2;

// The cache covers only the modules that are imported after this call.
enableCompileCache();
const { program } = await import("./program.js");

try {
  await program.parseAsync();
} catch (thrown) {
  progressDisplay.clear();
  if (shutdownSignal.aborted && thrown === shutdownSignal.reason) exitWithSignal(shutdownSignal.reason);
  const error = toUserError(thrown);
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode === 0 ? 0 : USER_ERROR_EXIT_CODE;
  } else if (error instanceof UserError) {
    console.error(`error: ${error.message}`);
    process.exitCode = USER_ERROR_EXIT_CODE;
  } else {
    console.error(error.stack);
    process.exitCode = 1;
  }
}
