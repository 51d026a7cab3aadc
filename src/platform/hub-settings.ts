// Reads the environment variables and the saved token that configure huggingface_hub.

import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { UserError } from "../core/errors.js";

export interface HubToken {
  readonly value: string;
  /** The environment variable or file that supplied the token. Messages contain this, and never `value`. */
  readonly source: string;
}

export interface HubSettings {
  /** The endpoint's URL, without a trailing slash. */
  readonly hubUrl: string;
  readonly token?: HubToken;
  /** The proxy URLs for each protocol. An empty string means no proxy. */
  readonly httpProxy: string;
  readonly httpsProxy: string;
  /** The maximum time for which a request may receive nothing. */
  readonly timeoutMs: number;
}

const DEFAULT_TIMEOUT_SECONDS = 30;

/** Returns the first of the environment variables `names` that is not blank. */
function findVariable(...names: string[]): { value: string; source: string } | undefined {
  return names.map((source) => ({ value: process.env[source]?.trim() ?? "", source })).find(({ value }) => value);
}

const isTrueValue = (value = ""): boolean => /^(1|on|yes|true)$/i.test(value);

/** Returns the name of the environment variable that enables offline mode, if there is one. */
export function findOfflineVariable(): string | undefined {
  const variable = findVariable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
  return isTrueValue(variable?.value) ? variable?.source : undefined;
}

export const isTokenDisabled = (): boolean => isTrueValue(process.env.HF_HUB_DISABLE_IMPLICIT_TOKEN);

/** Reads the token that `hf auth login` saves. */
function readSavedToken(): HubToken | undefined {
  const { HF_TOKEN_PATH, HF_HOME, XDG_CACHE_HOME } = process.env;
  const path = HF_TOKEN_PATH || join(HF_HOME || join(XDG_CACHE_HOME || "~/.cache", "huggingface"), "token");
  const source = path.replace(/^~(?=\/)/, homedir);
  const value = existsSync(source) ? readFileSync(source, "utf8").trim() : "";
  return value ? { value, source } : undefined;
}

function readToken(): HubToken | undefined {
  if (isTokenDisabled()) return undefined;
  const token = findVariable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN") ?? readSavedToken();
  // `fetch` would reject an invalid header with a message that contains the token.
  if (!token || /^[!-~]+$/.test(token.value)) return token;
  throw new UserError(`${token.source}: the token contains whitespace or non-ASCII characters. Copy it again.`);
}

function readProxyUrl(protocol: "http" | "https"): string {
  const variable = findVariable(`${protocol}_proxy`, `${protocol.toUpperCase()}_PROXY`, "all_proxy", "ALL_PROXY");
  if (!variable) return "";
  const { value, source } = variable;
  const url = value.includes("://") ? value.replace(/^socks5h:/, "socks5:") : `http://${value}`;
  if (/^(https?|socks5?):$/.test(URL.parse(url)?.protocol ?? "")) return url;
  // The value is omitted, because it may contain a password.
  throw new UserError(`${source} is not the URL of an HTTP or SOCKS5 proxy. Set it to http://HOST:PORT, or unset it.`);
}

export function readHubSettings(): HubSettings {
  const hubUrl = (findVariable("HF_ENDPOINT")?.value ?? "https://huggingface.co").replace(/\/+$/, "");
  const protocol = URL.parse(hubUrl)?.protocol;
  if (protocol !== "http:" && protocol !== "https:") {
    throw new UserError(`HF_ENDPOINT must be a URL that starts with http:// or https://, but is "${hubUrl}".`);
  }
  const httpsProxy = readProxyUrl("https");
  // Without `httpsProxy`, undici sends HTTPS requests through `httpProxy`, which huggingface_hub does not.
  const httpProxy = protocol === "https:" && !httpsProxy ? "" : readProxyUrl("http");
  const timeoutSeconds = Number(process.env.HF_HUB_DOWNLOAD_TIMEOUT);
  const timeoutMs = Math.ceil(1000 * (timeoutSeconds > 0 ? timeoutSeconds : DEFAULT_TIMEOUT_SECONDS));
  return { hubUrl, token: readToken(), httpProxy, httpsProxy, timeoutMs };
}
