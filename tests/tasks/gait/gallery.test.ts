import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync, statSync, symlinkSync, utimesSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { describe, expect, test } from "vitest";
import { z } from "zod";
import { UserError } from "../../../src/core/errors.js";
import { range } from "../../../src/core/math.js";
import { VersionedFileFormat, writeSafetensors } from "../../../src/formats/safetensors.js";
import {
  enrollSequences,
  loadGallery,
  removeSubject,
  summarizeGallery,
  updateGallery,
} from "../../../src/tasks/gait/predict/gallery.js";
import { createTempDirectory } from "../../support/temp-directory.js";

const OWNER = { fingerprint: "abc", parts: 2 };
const createEntry = (person, ...values) => ({ person, source: `${person}.mp4`, embedding: new Float32Array(values) });
const ann = createEntry("Ann", 0, 0, 0, 0);
const bob = createEntry("Bob", 3, 5, 4, 12);
const listSiblingFiles = (path) => readdirSync(dirname(path));
const listEnrolledSubjects = async (path) => (await summarizeGallery(path)).people.map(({ person }) => person);

async function createGallery(...entries) {
  const path = join(createTempDirectory(), "new directory", "people.gallery");
  await enrollSequences(path, OWNER, entries);
  return path;
}

async function expectUserError(promise, message) {
  await expect(promise).rejects.toThrow(UserError);
  await expect(promise).rejects.toThrow(message);
}

test("rank orders subjects by their nearest sequence, using the mean distance over parts", async () => {
  const gallery = await loadGallery(await createGallery(createEntry("Bob", 90, 90, 90, 90), bob, ann), OWNER);
  const expectedCandidates = [
    { person: "Ann", distance: 0 },
    { person: "Bob", distance: (5 + 13) / 2 },
  ];
  expect(gallery.rank(ann.embedding, 5)).toEqual(expectedCandidates);
  expect(gallery.rank(bob.embedding, 1)).toEqual([{ person: "Bob", distance: 0 }]);
  expect(() => gallery.rank(new Float32Array(6), 1)).toThrow("6 values");
});

test("enrollSequences skips a duplicate sequence, and rejects it under another subject", async () => {
  const path = await createGallery(ann, ann);
  const newEntries = [{ ...ann, source: "copy.mp4" }, createEntry("Ann", 0, 0, 0, 1)];
  expect(await enrollSequences(path, OWNER, newEntries)).toEqual({ people: [{ person: "Ann", walks: 2 }], walks: 2 });
  await expectUserError(enrollSequences(path, OWNER, [{ ...ann, person: "Cy" }]), 'enrolled as "Ann"');
});

test("a gallery file is readable only by its owner", async () => {
  const path = await createGallery(ann);
  writeFileSync(`${path}.partial`, "", { mode: 0o644 });
  await enrollSequences(path, OWNER, [bob]);
  expect(statSync(path).mode & 0o777).toBe(0o600);
});

describe("removeSubject", () => {
  test("erases all of the subject's data, also through a symbolic link", async () => {
    const path = await createGallery(ann, bob);
    const linkPath = join(createTempDirectory(), "link");
    symlinkSync(path, linkPath);
    expect(await removeSubject(linkPath, "Bob")).toEqual({ people: [{ person: "Ann", walks: 1 }], walks: 1 });
    expect(readFileSync(path)).toEqual(readFileSync(await createGallery(ann)));
    expect(listSiblingFiles(path)).toEqual(["people.gallery"]);
  });

  test("leaves a usable empty gallery after the last subject", async () => {
    const path = await createGallery(ann);
    expect(await removeSubject(path, "Ann")).toEqual({ people: [], walks: 0 });
    expect((await loadGallery(path, OWNER)).rank(ann.embedding, 3)).toEqual([]);
    await expectUserError(removeSubject(path, "Ann"), "The gallery is empty");
    expect((await enrollSequences(path, OWNER, [bob])).walks).toBe(1);
  });

  test("suggests the closest name for an unknown subject", async () => {
    await expectUserError(removeSubject(await createGallery(ann, bob), "bob"), 'Did you mean "Bob"?');
  });

  test("matches an accented name in either Unicode normalization form", async () => {
    const path = await createGallery({ ...ann, person: "Zoë".normalize("NFD") });
    expect((await removeSubject(path, "Zoë")).walks).toBe(0);
  });
});

describe("gallery validation", () => {
  test("rejects a gallery that another model created", async () => {
    const path = await createGallery(ann);
    const otherOwner = { ...OWNER, fingerprint: "xyz" };
    await expectUserError(enrollSequences(path, otherOwner, [bob]), "enroll again");
    await expectUserError(loadGallery(path, otherOwner), "enroll again");
  });

  test.each([
    [createEntry("Bob", 1, 2, 3, Number.NaN), "Bob.mp4: its embedding is not finite"],
    [createEntry("Bob", 1, 2), "Bob.mp4: its embedding has 2 values"],
    [{ ...bob, person: " " }, "Bob.mp4: the subject name is empty"],
  ])("rejects an invalid entry and enrolls nothing (%#)", async (invalidEntry, message) => {
    const path = await createGallery(ann);
    await expectUserError(enrollSequences(path, OWNER, [bob, invalidEntry]), message);
    expect(await listEnrolledSubjects(path)).toEqual(["Ann"]);
  });

  test.each([
    ["text", (path) => writeFileSync(path, "my notes")],
    ["unrelated tensors", (path) => writeSafetensors(path, { tensors: {}, metadata: {} })],
    ["a model", (path) => new VersionedFileFormat("model", z.object({})).write(path, {}, {})],
    [
      "a truncated gallery",
      async (path) => writeFileSync(path, readFileSync(await createGallery(ann)).subarray(0, -4)),
    ],
  ])("rejects a file that contains %s, and leaves it unchanged", async (_, writeFile) => {
    const path = join(createTempDirectory(), "file");
    await writeFile(path);
    const originalBytes = readFileSync(path);
    await expectUserError(enrollSequences(path, OWNER, [ann]), path);
    await expectUserError(removeSubject(path, "Ann"), path);
    expect(readFileSync(path)).toEqual(originalBytes);
    expect(listSiblingFiles(path)).toEqual(["file"]);
  });

  test("rejects embeddings that exceed the file size limit", async () => {
    const path = await createGallery(ann);
    const embedding = new Float32Array(1e6);
    const entries = range(501).map((person) => ({ ...bob, person: `${person}`, embedding }));
    await expectUserError(
      updateGallery(path, () => ({ owner: OWNER, entries })),
      "at most 2 GB",
    );
    expect(await listEnrolledSubjects(path)).toEqual(["Ann"]);
  });

  test("rejects a missing path or a directory", async () => {
    const directory = createTempDirectory();
    await expectUserError(summarizeGallery(join(directory, "none")), "no such file");
    await expectUserError(removeSubject(join(directory, "none"), "Ann"), "no such gallery");
    await expectUserError(removeSubject(join(directory, "nowhere", "none"), "Ann"), "no such file");
    await expectUserError(enrollSequences(directory, OWNER, [ann]), "this is a directory");
    expect(readdirSync(directory)).toEqual([]);
  });
});

describe("concurrent and interrupted updates", () => {
  /** Enrolls each subject in turn in a child process, and resolves to that process's exit code and signal. */
  function enrollInChildProcess(path, subjectIds, prelude = "") {
    const script = `
      import { enrollSequences } from "${new URL("../../../dist/tasks/gait/predict/gallery.js", import.meta.url)}";
      const [path, owner, subjectIds] = JSON.parse(process.argv[1]);
      ${prelude}
      for (const person of subjectIds) {
        const embedding = Float32Array.from(Buffer.from(person.padEnd(4)));
        await enrollSequences(path, owner, [{ person, source: "", embedding }]);
      }`;
    const args = ["--input-type=module", "--eval", script, JSON.stringify([path, OWNER, subjectIds])];
    return once(spawn(process.execPath, args, { stdio: "inherit" }), "exit");
  }

  const KILL_DURING_WRITE_SCRIPT = `
    const handle = await (await import("node:fs/promises")).open(process.execPath);
    const fileHandlePrototype = Object.getPrototypeOf(handle);
    await handle.close();
    fileHandlePrototype.sync = async function () {
      await this.truncate((await this.stat()).size - 8);
      process.kill(process.pid, "SIGKILL");
    };`;

  async function interruptEnrollment(person) {
    const path = await createGallery(ann);
    const originalBytes = readFileSync(path);
    expect(await enrollInChildProcess(path, [person], KILL_DURING_WRITE_SCRIPT)).toEqual([null, "SIGKILL"]);
    expect(readFileSync(`${path}.partial`, "latin1")).toContain(person);
    expect(readFileSync(path)).toEqual(originalBytes);
    return path;
  }

  test("enrollSequences loses no entries when several processes run concurrently", async () => {
    const path = join(createTempDirectory(), "people.gallery");
    const subjectGroups = range(3).map((groupIndex) =>
      range(10).map((subjectIndex) => `${groupIndex}-${subjectIndex}`),
    );
    await Promise.all(subjectGroups.map((subjectIds) => enrollInChildProcess(path, subjectIds)));
    expect(await listEnrolledSubjects(path)).toEqual(subjectGroups.flat());
  });

  test("SIGKILL during a write leaves the gallery intact, and the next enrollment succeeds", async () => {
    const path = await interruptEnrollment("Cy");
    await enrollSequences(path, OWNER, [bob]);
    expect(await listEnrolledSubjects(path)).toEqual(["Ann", "Bob"]);
    expect(listSiblingFiles(path)).toEqual(["people.gallery"]);
  });

  test("removeSubject deletes the partial file of an interrupted enrollment", async () => {
    const path = await interruptEnrollment("Cy");
    utimesSync(`${path}.lock`, 0, 0);
    await expectUserError(removeSubject(path, "Cy"), 'the subject "Cy" is not enrolled');
    expect(listSiblingFiles(path)).toEqual(["people.gallery"]);
  });
});
