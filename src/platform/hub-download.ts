import { createHash } from "node:crypto";
import { createReadStream, statSync } from "node:fs";
import { mkdir, open, rename, rm } from "node:fs/promises";
import { join, posix } from "node:path";
import { type ListFileEntry, listFiles, modelInfo } from "@huggingface/hub";
import { formatTruncatedList, UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { fingerprint } from "../formats/fingerprint.js";
import {
  getFailureReason,
  HubClient,
  HubStatusError,
  IncompleteDownloadError,
  isCertificateError,
} from "./hub-client.js";
import { type HubSettings, isTokenDisabled, readHubSettings } from "./hub-settings.js";

export interface HubFile {
  /** The Hub name as the user wrote it, for messages. */
  readonly name: string;
  readonly repo: string;
  readonly path: string;
  readonly revision: string;
}

/** A file's metadata at the commit that its revision refers to. */
type ResolvedEntry = ListFileEntry & { readonly commit: string };

interface DownloadPaths {
  readonly outputPath: string;
  /** Holds the partial file of an interrupted download, for a later call to resume. */
  readonly partialDirectory: string;
}

async function fetchFileEntry({ name, repo, path, revision }: HubFile, client: HubClient): Promise<ResolvedEntry> {
  // The token is not passed as `accessToken`, which rejects a mirror's tokens because they lack the prefix "hf_".
  const options = { hubUrl: client.settings.hubUrl, fetch: client.fetch };
  const { sha: commit } = await modelInfo({ ...options, name: repo, revision, additionalFields: ["sha"] });
  const otherPaths: string[] = [];
  for await (const entry of listFiles({ ...options, repo, revision: commit, path: posix.parse(path).dir })) {
    if (entry.type === "file" && entry.path === path) return { ...entry, commit };
    otherPaths.push(entry.path);
  }
  const pathList = formatTruncatedList(otherPaths, 12);
  throw new UserError(`${name}: ${repo} has no file ${path}. Add a file path to the name; it has ${pathList}.`);
}

const getFileSize = (path: string): number => statSync(path, { throwIfNoEntry: false })?.size ?? 0;

const getObjectId = (entry: ListFileEntry): string | undefined => (entry.lfs ?? entry).oid;

async function hasExpectedHash(path: string, entry: ListFileEntry): Promise<boolean> {
  // The Hub identifies LFS files by their SHA-256, and other files by their git blob hash.
  const hash = entry.lfs ? createHash("sha256") : createHash("sha1").update(`blob ${entry.size}\0`);
  for await (const chunk of createReadStream(path)) hash.update(chunk);
  return hash.digest("hex") === getObjectId(entry);
}

/** Appends the bytes of `url` from `offset` onwards to `partialPath`. */
async function downloadRange(url: string, offset: number, partialPath: string, client: HubClient): Promise<void> {
  const response = await client.fetch(url, { headers: offset > 0 ? { range: `bytes=${offset}-` } : {} });
  // A server that does not support ranges sends the whole file, with status 200.
  await using file = await open(partialPath, response.status === 206 ? "a" : "w");
  for await (const chunk of response.body ?? []) await file.writeFile(chunk);
  await file.sync();
}

/** Completes the file at `partialPath`, and verifies its hash. */
async function resumeDownload(
  url: string,
  entry: ListFileEntry,
  partialPath: string,
  client: HubClient,
): Promise<void> {
  const offset = getFileSize(partialPath);
  if (offset === 0 || offset < entry.size) await downloadRange(url, offset, partialPath, client);
  const byteCount = getFileSize(partialPath);
  if (byteCount < entry.size) throw new IncompleteDownloadError(`received ${byteCount} of ${entry.size} bytes`);
  if (await hasExpectedHash(partialPath, entry)) return;
  await rm(partialPath);
  // If the download was resumed, the corruption may be in the earlier bytes.
  throw new (offset > 0 ? IncompleteDownloadError : Error)("checksum mismatch");
}

async function downloadEntry(
  { name, repo, path }: HubFile,
  entry: ResolvedEntry,
  { outputPath, partialDirectory }: DownloadPaths,
  client: HubClient,
): Promise<void> {
  const encodedPath = path.split("/").map(encodeURIComponent).join("/");
  const url = `${client.settings.hubUrl}/${repo}/resolve/${entry.commit}/${encodedPath}`;
  // The name depends on the content, so the partial file of another commit is never resumed.
  const partialPath = join(partialDirectory, fingerprint([`${getObjectId(entry)}`]));
  await mkdir(partialDirectory, { recursive: true });
  let maxByteCount = getFileSize(partialPath);
  function hasProgressed(): boolean {
    const previousMaximum = maxByteCount;
    maxByteCount = Math.max(maxByteCount, getFileSize(partialPath));
    return maxByteCount > previousMaximum;
  }
  await client.withRetries(name, () => resumeDownload(url, entry, partialPath, client), hasProgressed);
  await rename(partialPath, outputPath);
  await rm(partialDirectory, { recursive: true });
}

function formatTokenHint({ token }: HubSettings): string {
  if (token) return `a token with access, which the one in ${token.source} lacks`;
  return isTokenDisabled()
    ? "a token, which HF_HUB_DISABLE_IMPLICIT_TOKEN disables"
    : "HF_TOKEN, or the token that `hf auth login` saves";
}

/** Returns the cause and fix of a 401, 403 or 404 response from the endpoint, or undefined for any other response. */
function describeAccessError(
  { response: { status, headers, url } }: HubStatusError,
  { repo }: HubFile,
  isMetadataReadable: boolean,
  client: HubClient,
): string | undefined {
  if (![401, 403, 404].includes(status) || !client.isHubOrigin(url)) return undefined;
  const { hubUrl, token } = client.settings;
  const tokenHint = formatTokenHint(client.settings);
  if (token && status === 401 && /invalid credentials|expired/i.test(headers.get("x-error-message") ?? "")) {
    return `${hubUrl} rejected the token in ${token.source} as invalid or expired. Replace or remove the token.`;
  }
  if (headers.get("x-error-code") === "GatedRepo" || (isMetadataReadable && status !== 404)) {
    return `the model is gated. Request access at ${hubUrl}/${repo}; the download then needs ${tokenHint}.`;
  }
  // The Hub does not tell an unauthorized client whether a model is private or does not exist.
  return `not found on ${hubUrl}. Check the name; a private model needs ${tokenHint}.`;
}

function describeTransferError(error: NodeJS.ErrnoException, { hubUrl, httpProxy, httpsProxy }: HubSettings): string {
  if (error.syscall) return `cannot be saved in the cache (${error.message}). Set LISSOM_CACHE to another directory.`;
  let fix = httpProxy || httpsProxy ? "Check the network, HTTP_PROXY, HTTPS_PROXY and NO_PROXY" : "Check the network";
  if (isCertificateError(error)) fix = "Set NODE_EXTRA_CA_CERTS to the certificate file of its issuer";
  if (error instanceof HubStatusError) fix = "Try again later";
  return `cannot be downloaded from ${hubUrl} (${getFailureReason(error)}). ${fix}, or pass a local file.`;
}

export async function downloadHubFile(file: HubFile, paths: DownloadPaths, onEvent: JobEventListener): Promise<void> {
  await using client = new HubClient(readHubSettings(), onEvent);
  const { name } = file;
  let entry: ResolvedEntry | undefined;
  try {
    entry = await client.withRetries(name, () => fetchFileEntry(file, client));
    const megabytes = Math.ceil(entry.size / 1e6);
    onEvent(createNoteEvent(`Downloading ${name} (${megabytes} MB) at commit ${entry.commit}. This happens once.`));
    await downloadEntry(file, entry, paths, client);
  } catch (thrown) {
    if (thrown instanceof UserError || !(thrown instanceof Error)) throw thrown;
    const accessMessage = thrown instanceof HubStatusError && describeAccessError(thrown, file, !!entry, client);
    throw new UserError(`${name}: ${accessMessage || describeTransferError(thrown, client.settings)}`);
  }
}
