import { UserError } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { abortSignalStorage, findProgram, runProgram } from "../subprocess.js";

export type InstallCommand = readonly [program: string, args: readonly string[]];

/** Returns the command that installs `packages` from conda-forge into `directory`, or [] if conda is not on PATH. */
export function createCondaCommands(directory: string, packages: readonly string[]): InstallCommand[] {
  const conda = findProgram("micromamba", "mamba", "conda");
  // On Apple silicon, an x86-64 build of conda would otherwise install x86-64 packages.
  const platform = process.platform === "darwin" && process.arch === "arm64" ? ["--platform", "osx-arm64"] : [];
  const args = ["create", "-y", "-p", directory, ...platform, "--override-channels", "-c", "conda-forge", ...packages];
  return conda ? [[conda, args]] : [];
}

/** Runs `commands` in order until one succeeds. If none does, throws an error with the hint from `formatHint`. */
export async function runInstallCommands(
  commands: readonly InstallCommand[],
  packageName: string,
  formatHint: (hasInstaller: boolean) => string,
  onEvent: JobEventListener,
): Promise<void> {
  const errorMessages: string[] = [];
  for (const [program, args] of commands) {
    onEvent(createNoteEvent(`Installing ${packageName} with ${program}. This happens once.`));
    try {
      await runProgram(program, args, abortSignalStorage.getStore());
      return;
    } catch (error) {
      errorMessages.push((error as Error).message);
    }
  }
  const summary = `${packageName} could not be installed. ${formatHint(commands.length > 0)}`;
  throw new UserError([summary, ...errorMessages].join("\n"));
}
