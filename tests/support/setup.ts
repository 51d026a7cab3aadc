import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { ensureDistributedAddon, prepareLibtorchEnvironment } from "../../src/platform/install/environment.js";
import { ensureFfmpeg } from "../../src/platform/install/ffmpeg.js";

/** Prepares the environment that test processes inherit, which lets each of them load libtorch. */
export async function setup({ provide }) {
  const notify = (event) => console.log(event.text);
  // ffmpeg is installed first, so that the inherited PATH includes its directory in the user's cache.
  await ensureFfmpeg(notify);
  Object.assign(process.env, await prepareLibtorchEnvironment(notify));
  provide("addonDirectories", [process.env.LISSOM_BRIDGE, await ensureDistributedAddon(notify)].map(dirname));
  // No test connects to another host, and Node would parse these certificates at each of hundreds of process starts.
  delete process.env.NODE_EXTRA_CA_CERTS;
  const suiteDirectory = mkdtempSync(join(tmpdir(), "lissom-suite-"));
  provide("suiteDirectory", suiteDirectory);
  process.env.NODE_COMPILE_CACHE = join(suiteDirectory, "compiled");
  return () => rmSync(suiteDirectory, { recursive: true });
}
