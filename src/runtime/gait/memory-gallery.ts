import { UserError } from "../../core/errors.js";
import type { FileSource, NamedFile } from "../session.js";
import {
  assertEmbeddingComparable,
  assertGalleryOwner,
  createGalleryIndex,
  encodeGallery,
  fromPartVectors,
  type GalleryEntry,
  type GalleryOwner,
  groupEntriesByPerson,
  type Identity,
  parseGallery,
  resolveIdentity,
} from "./gallery.js";

/** One vector per body part, [P, D]. The distance between embeddings is the mean Euclidean distance over the parts. */
export type Embedding = number[][];

export interface IdentifyOptions {
  /** The number of candidates to return. The default is 5. */
  readonly top?: number;
  /** The distance above which the person is unknown. The default is the threshold in the model card. */
  readonly threshold?: number;
}

/** An in-memory set of enrolled people and their gait embeddings. */
export class Gallery {
  #entries: GalleryEntry[] = [];

  constructor(
    private readonly owner: GalleryOwner,
    private readonly defaultThreshold: number | undefined,
    private readonly readSource: (source: FileSource) => Promise<NamedFile>,
  ) {}

  /** The enrolled people in natural order, each with their number of sequences. */
  get people(): { person: string; walks: number }[] {
    return groupEntriesByPerson(this.#entries).map(([person, { length }]) => ({ person, walks: length }));
  }

  /** Gait is biometric data: enroll only people who have consented. */
  enroll(person: string, embedding: Embedding): void {
    if (person.trim() === "") throw new UserError("The person's name is empty. Provide a name to enroll under.");
    const entry = { person: person.normalize(), source: person, embedding: fromPartVectors(embedding) };
    assertEmbeddingComparable(entry.embedding, this.#entries, person);
    this.#entries.push(entry);
  }

  identify(embedding: Embedding, { top = 5, threshold = this.defaultThreshold }: IdentifyOptions = {}): Identity {
    const candidates = createGalleryIndex(this.#entries, embedding.length).rank(fromPartVectors(embedding), top);
    return resolveIdentity(candidates, threshold ?? null);
  }

  /** Removes every sequence of `person`. Returns whether they were enrolled. */
  remove(person: string): boolean {
    const previousCount = this.#entries.length;
    this.#entries = this.#entries.filter((entry) => entry.person !== person.normalize());
    return this.#entries.length < previousCount;
  }

  /** Adds the sequences of a gallery file, except those that the same person already has. */
  async merge(source: FileSource): Promise<void> {
    const file = await this.readSource(source);
    const contents = parseGallery(file);
    assertGalleryOwner(file.name, contents, this.owner);
    for (const { embedding } of contents.entries) assertEmbeddingComparable(embedding, this.#entries, file.name);
    const entriesByPerson = Map.groupBy(this.#entries, ({ person }) => person);
    const isEnrolled = ({ person, embedding }: GalleryEntry): boolean =>
      (entriesByPerson.get(person) ?? []).some((entry) => entry.embedding.every((value, i) => value === embedding[i]));
    this.#entries = this.#entries.concat(contents.entries.filter((entry) => !isEnrolled(entry)));
  }

  /** Returns the contents of a gallery file, which `model.gallery` and the command line read. */
  toBytes(): Uint8Array<ArrayBuffer> {
    return encodeGallery({ owner: this.owner, entries: this.#entries });
  }
}
