import { createHash } from "node:crypto";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { onTestFinished } from "vitest";

function listTreeEntries(directory) {
  return readdirSync(directory).map((path) => {
    const bytes = readFileSync(join(directory, path));
    return { type: "file", path, size: bytes.length, lfs: { oid: createHash("sha256").update(bytes).digest("hex") } };
  });
}

/**
 * Returns the URL of a mock Hub on which each of `models`, or by default every model, has the files in `directory`.
 * `otherDirectories` maps the names of further models to their directories.
 */
export async function startMockHub(directory, models = [""], otherDirectories = {}) {
  const repositories = [...Object.entries(otherDirectories), ...models.map((model) => [model, directory])];
  const server = createServer(({ url }, response) => {
    const root = repositories.find(([model]) => url.includes(model))?.[1];
    if (!root) response.writeHead(404).end();
    else if (url.includes("/resolve/")) response.end(readFileSync(join(root, url.split("/").at(-1))));
    else response.end(JSON.stringify(url.includes("/tree/") ? listTreeEntries(root) : { sha: "a".repeat(40) }));
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  onTestFinished(() => void server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}
