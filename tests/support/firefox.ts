// Drives a stock Firefox over WebDriver BiDi. Playwright cannot, because it sends commands that ESR does not have.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { findProgram } from "../../src/platform/subprocess.js";

export const FIREFOX = process.env.FIREFOX ?? findProgram("firefox-esr", "firefox");

/** The camera is fake, and no host name resolves. */
const PREFERENCES = {
  "media.navigator.streams.fake": true,
  "media.navigator.permission.disabled": true,
  "network.dns.disabled": true,
  "network.trr.mode": 5,
  "network.captive-portal-service.enabled": false,
  "network.connectivity-service.enabled": false,
  "dom.ipc.processPrelaunch.enabled": false,
};

async function readBidiUrl(stderr) {
  for await (const line of createInterface({ input: stderr })) {
    const url = /WebDriver BiDi listening on (\S+)/.exec(line)?.[1];
    if (url) return url;
  }
  throw new Error("Firefox exited before it started WebDriver BiDi.");
}

/** Opens `url`. `evaluate(callback, ...args)` runs a function in the page; its arguments and result are JSON. */
export async function openInFirefox(url, profileDirectory) {
  const { LD_PRELOAD, GLIBC_TUNABLES, ...env } = process.env;
  const lines = Object.entries(PREFERENCES).map(([name, value]) => `user_pref("${name}", ${value});\n`);
  writeFileSync(join(profileDirectory, "user.js"), lines.join(""));
  const args = ["--headless", "--no-remote", "--profile", profileDirectory, "--remote-debugging-port=0", "about:blank"];
  const browser = spawn(FIREFOX, args, { env, stdio: ["ignore", "ignore", "pipe"] });
  process.once("exit", () => browser.kill());
  const socket = new WebSocket(`${await readBidiUrl(browser.stderr)}/session`);
  browser.stderr.resume();
  await once(socket, "open");

  /** Await each command before the next. The session subscribes to no event, so the next message is the response. */
  async function sendCommand(method, params) {
    socket.send(JSON.stringify({ id: 0, method, params }));
    const { result, message } = JSON.parse((await once(socket, "message"))[0].data);
    if (!result || result.exceptionDetails) throw new Error(`${method}: ${message ?? result.exceptionDetails.text}`);
    return result;
  }

  await sendCommand("session.new", { capabilities: {} });
  const { context } = await sendCommand("browsingContext.create", { type: "tab" });
  await sendCommand("browsingContext.navigate", { context, url, wait: "complete" });
  return {
    async evaluate(callback, ...args) {
      const expression = `(async () => JSON.stringify((await (${callback})(...${JSON.stringify(args)})) ?? null))()`;
      const params = { expression, target: { context }, awaitPromise: true, userActivation: true };
      return JSON.parse((await sendCommand("script.evaluate", params)).result.value);
    },
    async close() {
      browser.kill();
      await once(browser, "exit");
    },
  };
}
