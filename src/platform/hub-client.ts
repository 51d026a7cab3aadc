import { setTimeout as sleep } from "node:timers/promises";
import pRetry from "p-retry";
import { EnvHttpProxyAgent, type RequestInit, fetch as undiciFetch } from "undici";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import type { HubSettings } from "./hub-settings.js";
import { abortSignalStorage } from "./subprocess.js";

/** huggingface_hub's backoff: delays of 1, 2, 4, 8 and 8 seconds. */
const BACKOFF_OPTIONS = { retries: 5, minTimeout: 1000, maxTimeout: 8000 };
/** The Hub's rate limits reset every five minutes. A server that requests a longer delay is not retried. */
const MAX_RETRY_AFTER_SECONDS = 300;

/** A response with an error status. */
export class HubStatusError extends Error {
  constructor(readonly response: Pick<Response, "status" | "url"> & { readonly headers: Pick<Headers, "get"> }) {
    super(`HTTP status ${response.status}`);
  }
}

/** A download that ended without an HTTP error but is invalid, and that another attempt can complete. */
export class IncompleteDownloadError extends Error {}

/** Returns the message of the innermost cause of `error`, because that of `fetch` is always "fetch failed". */
export function getFailureReason(error: Error): string {
  return (error.cause instanceof Error && getFailureReason(error.cause)) || error.message;
}

export const isCertificateError = (error: Error): boolean => /certificate/i.test(getFailureReason(error));

/** Returns the delay that a response requests with `Retry-After` or, for status 429, the Hub's `RateLimit` header. */
function getRetryAfterSeconds(error: Error): number {
  if (!(error instanceof HubStatusError)) return 0;
  const { status, headers } = error.response;
  const resetSeconds = status === 429 ? /;\s*t=(\d+)/.exec(headers.get("ratelimit") ?? "")?.[1] : undefined;
  return Number(headers.get("retry-after") ?? resetSeconds) || 0;
}

function isTransientError(error: Error): boolean {
  if (error instanceof HubStatusError) {
    const { status } = error.response;
    return (
      (status === 408 || status === 429 || status >= 500) && getRetryAfterSeconds(error) <= MAX_RETRY_AFTER_SECONDS
    );
  }
  // `fetch` reports every network failure as a `TypeError`.
  return error instanceof IncompleteDownloadError || (error instanceof TypeError && !isCertificateError(error));
}

/** Sends requests to the Hub through the configured proxy. Disposing of it closes its connections. */
export class HubClient {
  readonly #dispatcher: EnvHttpProxyAgent;
  readonly #signal = abortSignalStorage.getStore();

  constructor(
    readonly settings: HubSettings,
    private readonly onEvent: JobEventListener,
  ) {
    const { httpProxy, httpsProxy, timeoutMs } = settings;
    // The agent reads NO_PROXY itself.
    this.#dispatcher = new EnvHttpProxyAgent({
      httpProxy,
      httpsProxy,
      headersTimeout: timeoutMs,
      bodyTimeout: timeoutMs,
    });
  }

  isHubOrigin(url: string): boolean {
    return new URL(url).origin === new URL(this.settings.hubUrl).origin;
  }

  /**
   * Like the global `fetch`, but rejects for an error status. The token is sent only to the endpoint's origin: a
   * pagination link can name another, and undici removes the header on a cross-origin redirect.
   */
  readonly fetch: typeof fetch = async (input, options) => {
    const url = String(input);
    const { token } = this.settings;
    const headers = new Headers(options?.headers);
    if (token && this.isHubOrigin(url)) headers.set("authorization", `Bearer ${token.value}`);
    const request = { ...options, headers: [...headers], dispatcher: this.#dispatcher, signal: this.#signal };
    const response = await undiciFetch(url, request as RequestInit);
    if (response.ok) return response as unknown as Response;
    await response.body?.cancel();
    throw new HubStatusError(response);
  };

  /**
   * Calls `attempt` until it succeeds, with exponential backoff after each transient error. A failed attempt for
   * which `hasProgressed` returns true is repeated immediately, and does not count towards the retry limit.
   */
  withRetries<T>(name: string, attempt: () => Promise<T>, hasProgressed = (): boolean => false): Promise<T> {
    return pRetry(attempt, {
      ...BACKOFF_OPTIONS,
      signal: this.#signal,
      shouldConsumeRetry: () => !hasProgressed(),
      shouldRetry: async ({ error, retryDelay }) => {
        if (!isTransientError(error)) return false;
        const delayMs = Math.max(retryDelay, 1000 * getRetryAfterSeconds(error));
        const action = delayMs > 0 ? `Retrying in ${Math.ceil(delayMs / 1000)} s` : "Resuming";
        this.onEvent(createNoteEvent(`${name}: the download failed (${getFailureReason(error)}). ${action}.`));
        // `pRetry` waits for the remaining `retryDelay`.
        await sleep(delayMs - retryDelay, undefined, { signal: this.#signal });
        return true;
      },
    });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#dispatcher.destroy();
  }
}
