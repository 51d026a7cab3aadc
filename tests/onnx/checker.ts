// Runs the reference ONNX checker, in one Python process per test file.
import { spawn, spawnSync } from "node:child_process";
import { createInterface } from "node:readline";
import { afterAll } from "vitest";

const PYTHON = process.env.PYTHON ?? "python3";
const CHECKER_SCRIPT = `
import onnx, sys
while size := sys.stdin.buffer.readline():
    try:
        onnx.checker.check_model(sys.stdin.buffer.read(int(size)), full_check=True)
        print("valid", flush=True)
    except Exception as error:
        print(repr(error), flush=True)`;

export const hasOnnxChecker = spawnSync(PYTHON, ["-c", "import onnx"]).status === 0;

const checker = hasOnnxChecker
  ? spawn(PYTHON, ["-c", CHECKER_SCRIPT], { stdio: ["pipe", "pipe", "inherit"] })
  : undefined;
const resultLines = checker && createInterface(checker.stdout)[Symbol.asyncIterator]();
afterAll(() => void checker?.stdin.end());

/** Returns "valid", or the checker's exception as text. */
export async function runOnnxChecker(bytes) {
  checker.stdin.write(`${bytes.length}\n`);
  checker.stdin.write(bytes);
  return (await resultLines.next()).value;
}
