import { createHash } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { basename, dirname, join } from "node:path";
import { afterEach, beforeEach, expect, onTestFinished, test, vi } from "vitest";
import { runAbortable } from "../../src/launcher/abort.js";
import { fetchFromHub, isHubName } from "../../src/platform/hub.js";
import { createTempDirectory } from "../support/temp-directory.js";

// The backoff is scaled from seconds to milliseconds.
vi.mock("p-retry", async (importOriginal) => {
  const { default: pRetry } = await importOriginal();
  return {
    default: (attempt, options) =>
      pRetry(attempt, { ...options, minTimeout: options.minTimeout / 1000, maxTimeout: options.maxTimeout / 1000 }),
  };
});

const OLD_COMMIT = "a".repeat(40);
const NEW_COMMIT = "b".repeat(40);
const COMMITS = {
  [OLD_COMMIT]: { "model.safetensors": "old weights", "onnx/my model.onnx": "a graph" },
  [NEW_COMMIT]: { "model.safetensors": "new weights" },
};
const computeDigest = (algorithm, text) => createHash(algorithm).update(text).digest("hex");

function createTreeEntry([path, content]) {
  const entry = {
    type: "file",
    path,
    size: content.length,
    oid: computeDigest("sha1", `blob ${content.length}\0${content}`),
  };
  return path.endsWith(".safetensors")
    ? { ...entry, oid: "pointer", lfs: { oid: computeDigest("sha256", content) } }
    : entry;
}

let hub;

/** Serves a mock Hub with one model, `lab/net`. */
function handleRequest(request, response) {
  const urlPath = decodeURIComponent(request.url.split("?")[0]);
  const [, endpoint, revision, path = ""] = /lab\/net\/(revision|tree|resolve)\/([^/]+)\/?(.*)/.exec(urlPath) ?? [];
  const sha = hub.branches[revision] ?? revision;
  const files = COMMITS[sha];
  hub.requests.push({ endpoint, ...request.headers });
  if (hub.failures.length > 0) response.writeHead(...hub.failures.shift()).end();
  else if (hub.token && request.headers.authorization !== `Bearer ${hub.token}`) response.writeHead(401).end();
  else if (!files) response.writeHead(404).end();
  else if (endpoint === "revision") response.end(JSON.stringify({ sha }));
  else if (endpoint === "resolve") hub.send(response, files[path], request);
  else response.end(JSON.stringify(Object.entries(files).map(createTreeEntry)));
}

const sendContent = (response, content) => response.end(content);

beforeEach(async () => {
  const server = createServer(handleRequest).listen(0, "127.0.0.1");
  await once(server, "listening");
  hub = {
    branches: { main: OLD_COMMIT, v2: NEW_COMMIT },
    send: sendContent,
    requests: [],
    /** The status and headers of the next responses. */
    failures: [],
    stop: () => server.close().closeAllConnections(),
  };
  vi.stubEnv("HF_ENDPOINT", `http://127.0.0.1:${server.address().port}/`);
  vi.stubEnv("HF_HOME", createTempDirectory());
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
});

afterEach(() => {
  hub.stop();
  vi.unstubAllEnvs();
});

const readHubFile = async (name) => readFileSync(await fetchFromHub(name, () => {}), "utf8");

test("fetchFromHub resolves the default file or a path, at any revision", async () => {
  expect(["hf:lab/net", "lab/net.safetensors"].map(isHubName)).toEqual([true, false]);
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
  expect(await readHubFile("hf:lab/net@v2")).toBe("new weights");
  expect(await readHubFile(`hf:lab/net/onnx/my model.onnx@${OLD_COMMIT}`)).toBe("a graph");
  expect(basename(await fetchFromHub("hf:lab/net/onnx/my model.onnx", () => {}))).toBe("my model.onnx");
});

test("fetchFromHub keeps its cached file when the branch moves, and works offline", async () => {
  const onEvent = vi.fn();
  await Promise.all([fetchFromHub("hf:lab/net", onEvent), fetchFromHub("hf:lab/net", onEvent)]);
  expect(onEvent.mock.calls).toEqual([[{ type: "note", text: expect.stringContaining(OLD_COMMIT) }]]);
  hub.branches.main = NEW_COMMIT;
  expect(await readHubFile("hf:lab/net/model.safetensors@main")).toBe("old weights");
  hub.stop();
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
  await expect(readHubFile("hf:lab/net@v2")).rejects.toThrow(
    /hf:lab\/net@v2: cannot be downloaded .* Check the network/,
  );
});

test("fetchFromHub needs HF_TOKEN for a private model", async () => {
  hub.token = "hf_secret";
  await expect(readHubFile("hf:lab/net")).rejects.toThrow(/needs HF_TOKEN/);
  vi.stubEnv("HF_TOKEN", hub.token);
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
});

test.each([
  [
    "ends early",
    (response) => response.writeHead(200, { "content-length": 11 }).write("old", () => response.destroy()),
  ],
  ["fails its checksum", (response) => response.end("bad weights")],
  ["gets status 503", (response) => response.writeHead(503).end()],
])("fetchFromHub rejects a download that always %s, and the next call restarts it", async (_, send) => {
  hub.send = send;
  await expect(readHubFile("hf:lab/net")).rejects.toThrow(/hf:lab\/net: cannot be downloaded/);
  hub.send = sendContent;
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
});

test("an abort signal cancels a download, and the next call restarts it", async () => {
  const controller = new AbortController();
  let connectionClosed;
  hub.send = (response) => {
    connectionClosed = once(response, "close");
    response
      .writeHead(200, { "content-length": 11 })
      .write("old", () => setTimeout(() => controller.abort("abort reason"), 50));
  };
  await expect(runAbortable(controller, (onEvent) => fetchFromHub("hf:lab/net", onEvent))).rejects.toBe("abort reason");
  await connectionClosed;
  hub.send = sendContent;
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
});

test.each([
  ["hf:lab/nett", /hf:lab\/nett: not found/],
  ["hf:lab/net@v3", /hf:lab\/net@v3: not found/],
  ["hf:lab/net/weights.pt", /has no file weights.pt.* it has model.safetensors/],
  ["hf:net", /write hf:owner\/name/],
  ["hf:../net", /write hf:owner\/name/],
  ["hf:lab/net/../other", /write hf:owner\/name/],
])("fetchFromHub rejects %s", (name, message) => expect(readHubFile(name)).rejects.toThrow(message));

/** Starts another server on the loopback interface, and returns its URL. */
async function startServer(listener) {
  const server = createServer(listener).listen(0, "127.0.0.1");
  await once(server, "listening");
  onTestFinished(() => void server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

const listRanges = () => hub.requests.filter(({ endpoint }) => endpoint === "resolve").map(({ range }) => range);

/** Returns a handler that supports ranges, and closes the connection after `maxByteCount` bytes. */
function createRangeSender(maxByteCount) {
  return (response, content, { headers }) => {
    const remainder = content.slice(Number(/\d+/.exec(headers.range ?? "0")));
    response.writeHead(headers.range ? 206 : 200, { "content-length": remainder.length });
    if (remainder.length <= maxByteCount) response.end(remainder);
    else response.write(remainder.slice(0, maxByteCount), () => setTimeout(() => response.destroy(), 50));
  };
}

test("fetchFromHub retries statuses 429 and 5xx five times, and logs each retry", async () => {
  const onEvent = vi.fn();
  hub.failures = [[429], [500], [502], [503], [504]];
  expect(readFileSync(await fetchFromHub("hf:lab/net", onEvent), "utf8")).toBe("old weights");
  expect(onEvent.mock.calls.filter(([{ text }]) => /HTTP status \d+\). Retrying in/.test(text))).toHaveLength(5);
  hub.failures = Array(7).fill([503]);
  await expect(readHubFile("hf:lab/net@v2")).rejects.toThrow(/HTTP status 503\). Try again later/);
  expect(hub.failures).toHaveLength(1);
});

test.each([{ "retry-after": "120" }, { ratelimit: '"api";r=0;t=120' }])(
  "fetchFromHub waits for the delay in %o, and an abort signal ends the wait",
  async (headers) => {
    const controller = new AbortController();
    const onEvent = vi.fn(() => void setTimeout(() => controller.abort("abort reason"), 50));
    hub.failures = [[429, headers]];
    await expect(runAbortable(controller, () => fetchFromHub("hf:lab/net", onEvent))).rejects.toBe("abort reason");
    expect([onEvent.mock.calls[0][0].text, hub.requests.length]).toEqual([expect.stringMatching(/in 120 s/), 1]);
  },
);

test("fetchFromHub resumes a download for as long as it progresses", async () => {
  hub.send = createRangeSender(1);
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
  expect(listRanges().at(-1)).toBe("bytes=10-");
});

test.each([
  ["resumes", "old", [undefined, "bytes=3-"]],
  ["discards", "bad", [undefined, "bytes=3-", undefined]],
])("fetchFromHub %s the partial file %j of an earlier call", async (_, prefix, expectedRanges) => {
  hub.send = (response) => {
    hub.failures = [[400]];
    response.end(prefix);
  };
  await expect(readHubFile("hf:lab/net")).rejects.toThrow(/HTTP status 400/);
  hub.requests.pop();
  hub.send = createRangeSender(Infinity);
  const path = await fetchFromHub("hf:lab/net", () => {});
  expect([readFileSync(path, "utf8"), listRanges()]).toEqual(["old weights", expectedRanges]);
  expect(readdirSync(join(path, "../.."))).toEqual([basename(dirname(path))]);
});

test("HF_HUB_OFFLINE allows cached files, and sends no request", async () => {
  vi.stubEnv("HF_HUB_OFFLINE", "0");
  await readHubFile("hf:lab/net");
  hub.requests = [];
  vi.stubEnv("HF_HUB_OFFLINE", "True");
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
  await expect(readHubFile("hf:lab/net@v2")).rejects.toThrow(/not in the cache, and HF_HUB_OFFLINE disables/);
  expect(hub.requests).toEqual([]);
});

test.each([
  ["HF_HOME", "", "token"],
  ["HF_TOKEN_PATH", "saved", "saved"],
  ["XDG_CACHE_HOME", "", "huggingface/token"],
])("fetchFromHub reads the token that is saved under %s, with any prefix", async (variable, value, tokenPath) => {
  const directory = createTempDirectory();
  hub.token = "mirror-secret";
  mkdirSync(join(directory, "huggingface"));
  writeFileSync(join(directory, tokenPath), `${hub.token}\r\n`);
  vi.stubEnv("HF_HOME", undefined);
  vi.stubEnv(variable, join(directory, value));
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
  vi.stubEnv("HF_TOKEN", "hf_other");
  await expect(readHubFile("hf:lab/net@v2")).rejects.toThrow(/which the one in HF_TOKEN lacks/);
  vi.stubEnv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  await expect(readHubFile("hf:lab/net@v2")).rejects.toThrow(/HF_HUB_DISABLE_IMPLICIT_TOKEN disables/);
  expect(hub.requests.at(-1).authorization).toBeUndefined();
});

test("the token is not sent to the origin of a redirect or of a pagination link", async () => {
  const authorizations = [];
  const otherUrl = await startServer(({ url, headers }, response) => {
    authorizations.push(headers.authorization);
    const entries = [createTreeEntry(["model.safetensors", "old weights"])];
    response.end(url === "/page" ? JSON.stringify(entries) : "old weights");
  });
  const hubUrl = await startServer((request, response) => {
    if (!request.url.includes("/tree/")) handleRequest(request, response);
    else response.writeHead(200, { link: `<${otherUrl}/page>; rel="next"` }).end("[]");
  });
  hub.token = "hf_secret";
  hub.send = (response) => response.writeHead(302, { location: `${otherUrl}/file` }).end();
  vi.stubEnv("HF_ENDPOINT", hubUrl);
  vi.stubEnv("HF_TOKEN", hub.token);
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
  expect(authorizations).toEqual([undefined, undefined]);
});

test.each([
  ["", 401, {}, /is gated. Request access at http.*\/lab\/net; .* needs HF_TOKEN/],
  ["hf_secret", 403, { "x-error-code": "GatedRepo" }, /is gated.* the one in HF_TOKEN lacks/],
  ["hf_secret", 401, { "x-error-message": "Invalid credentials in Authorization header" }, /rejected the token in/],
  ["hf_a\nb", 401, {}, /^HF_TOKEN: the token contains whitespace/],
])("with the token %j, status %i for a file is explained", async (token, status, headers, message) => {
  vi.stubEnv("HF_TOKEN", token);
  hub.send = (response) => response.writeHead(status, headers).end();
  await expect(readHubFile("hf:lab/net")).rejects.toThrow(message);
  expect(listRanges().length).toBeLessThan(2);
});

test.each(["HTTP_PROXY", "http_proxy", "ALL_PROXY"])("fetchFromHub uses %s, except for NO_PROXY", async (variable) => {
  const handleProxyRequest = vi.fn(handleRequest);
  vi.stubEnv(variable, (await startServer(handleProxyRequest)).replace("http://", ""));
  expect(await readHubFile("hf:lab/net")).toBe("old weights");
  expect(handleProxyRequest).toHaveBeenCalledTimes(3);
  vi.stubEnv("NO_PROXY", "example.org, 127.0.0.1");
  expect(await readHubFile("hf:lab/net@v2")).toBe("new weights");
  expect(handleProxyRequest).toHaveBeenCalledTimes(3);
});

test("an HTTPS endpoint is tunneled through HTTPS_PROXY, which does not receive the token", async () => {
  const connectRequests = [];
  const proxy = createServer().listen(0, "127.0.0.1");
  proxy.on("connect", ({ url, headers }, socket) => {
    connectRequests.push([url, headers.authorization]);
    socket.end("HTTP/1.1 403 Forbidden\r\n\r\n");
  });
  await once(proxy, "listening");
  onTestFinished(() => void proxy.close());
  const { host } = new URL(process.env.HF_ENDPOINT);
  vi.stubEnv("HF_ENDPOINT", `https://${host}`);
  vi.stubEnv("HF_TOKEN", "hf_secret");
  vi.stubEnv("HTTPS_PROXY", `http://127.0.0.1:${proxy.address().port}`);
  await expect(readHubFile("hf:lab/net")).rejects.toThrow(/403.*HTTPS_PROXY/);
  expect(connectRequests[0]).toEqual([host, undefined]);
});
