import { once } from "node:events";
import type { IncomingMessage, ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { extname } from "node:path";
import { UserError } from "../core/errors.js";

/** A running HTTP server. */
export interface Site {
  readonly url: string;
  close(): Promise<void>;
}

/** The response bodies, by URL path. No part of a request is ever used as a file path. */
type Routes = ReadonlyMap<string, () => Promise<Uint8Array | string>>;

const CONTENT_TYPES: Record<string, string> = {
  "": "text/html; charset=utf-8",
  ".css": "text/css",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".json": "application/json",
  ".wasm": "application/wasm",
  ".onnx": "application/octet-stream",
};

const SECURITY_HEADERS = {
  // The page cannot send data to any other origin.
  "Content-Security-Policy":
    "default-src 'self' blob:; script-src 'self' 'wasm-unsafe-eval'; img-src blob: data:; form-action 'none'; frame-ancestors 'none'",
  // These two headers enable cross-origin isolation, which WASM threads require.
  "Cross-Origin-Opener-Policy": "same-origin",
  "Cross-Origin-Embedder-Policy": "require-corp",
  "Cross-Origin-Resource-Policy": "same-origin",
  "X-Content-Type-Options": "nosniff",
  "Cache-Control": "no-store",
};

/** Checking the Host header prevents DNS rebinding. Any port is accepted, since a tunnel may change it. */
const LOCAL_HOST_PATTERN = /^(localhost|127\.0\.0\.1|\[::1\])(:\d+)?$/i;

async function handleRequest(
  routes: Routes,
  { headers, method, url = "" }: IncomingMessage,
  response: ServerResponse,
): Promise<unknown> {
  const [path] = url.split("?");
  const readBody = routes.get(path);
  if (!LOCAL_HOST_PATTERN.test(headers.host ?? "")) return response.writeHead(403).end();
  if (method !== "GET" && method !== "HEAD") return response.writeHead(405, { Allow: "GET, HEAD" }).end();
  if (!readBody) return response.writeHead(404).end();
  const body = await readBody();
  const contentHeaders = { "Content-Type": CONTENT_TYPES[extname(path)], "Content-Length": Buffer.byteLength(body) };
  return response.writeHead(200, { ...SECURITY_HEADERS, ...contentHeaders }).end(body);
}

/** Serves `routes` on the loopback interface only. */
export async function startServer(routes: Routes, port: number): Promise<Site> {
  // Importing node:http also loads Node's fetch client, which would delay the start of every command.
  const { createServer } = await import("node:http");
  const server = createServer((request, response) => {
    handleRequest(routes, request, response).catch(() => response.writeHead(500).end());
  });
  await once(server.listen(port, "127.0.0.1"), "listening").catch(({ code }: NodeJS.ErrnoException) => {
    const cause = code === "EADDRINUSE" ? "is in use" : `cannot be opened (${code})`;
    throw new UserError(`Port ${port} ${cause}. Choose another --port, or omit it to use a free port.`);
  });
  return {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}/`,
    async close() {
      server.close().closeAllConnections();
      await once(server, "close");
    },
  };
}
