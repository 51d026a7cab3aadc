// Vitest runs this module in the process of each test file. Files run in parallel, so each gets a separate cache
// directory and a limited number of threads.
import { mkdtempSync, symlinkSync } from "node:fs";
import { basename, join } from "node:path";
import { expect, inject } from "vitest";

/** These files use two threads, because libtorch then takes other code paths, and one crash occurred only on those. */
const MULTITHREADED_TEST_PATTERN =
  /\/tests\/(backend\/|graph\/|torch\/|tasks\/\w+\/models\.|integration\/(unlabelled|strided-conv-overrun)\.|train\/(trainer|optimizers)\.)[^/]*$/;

process.env.OMP_NUM_THREADS ??= MULTITHREADED_TEST_PATTERN.test(expect.getState().testPath) ? "2" : "1";
// A spin-waiting OpenMP thread would occupy the core that the other thread needs.
process.env.OMP_WAIT_POLICY = "passive";

// The native addons are linked from the user's cache, so tests neither rebuild them nor write to that cache.
const cacheDirectory = mkdtempSync(join(inject("suiteDirectory"), "cache-"));
for (const addonDirectory of inject("addonDirectories")) {
  symlinkSync(addonDirectory, join(cacheDirectory, basename(addonDirectory)));
}
process.env.LISSOM_CACHE = cacheDirectory;

// The user's Hub settings, saved token and proxies must not apply to the mock Hubs.
const HUB_VARIABLE_PATTERN = /^(HF_.*|HUGGING_FACE_HUB_TOKEN|TRANSFORMERS_OFFLINE|(HTTPS?|ALL|NO)_PROXY)$/i;
for (const name of Object.keys(process.env)) if (HUB_VARIABLE_PATTERN.test(name)) delete process.env[name];
process.env.HF_HOME = cacheDirectory;
// This is not a URL, so a download in a test that starts no mock Hub fails immediately, without a connection.
process.env.HF_ENDPOINT = "no mock Hub";
