import { chromium } from "playwright-core";
import { findProgram } from "../../src/platform/subprocess.js";

export const CHROMIUM = process.env.CHROMIUM ?? findProgram("chromium", "chromium-browser", "google-chrome");

/**
 * Launches Chromium with software WebGPU and a fake camera, which plays the .y4m file `cameraPath` in a loop if it is
 * given. No host other than 127.0.0.1 resolves.
 */
export function launchChromium({ cameraPath = "" } = {}) {
  const { LD_PRELOAD, GLIBC_TUNABLES, ...env } = process.env;
  const args = [
    "--use-fake-device-for-media-stream",
    ...(cameraPath ? [`--use-file-for-fake-video-capture=${cameraPath}`] : []),
    "--disable-background-networking",
    "--disable-quic",
    "--use-fake-ui-for-media-stream",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  ];
  return chromium.launch({ executablePath: CHROMIUM, env, args });
}

/** Opens `url`. `errors` collects the page's uncaught exceptions and console errors. */
export async function openPage(browser, url) {
  const page = await browser.newPage();
  const errors = [];
  page.setDefaultTimeout(120_000);
  page.on("pageerror", ({ message }) => errors.push(message));
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  await page.goto(url);
  return { page, errors };
}
