import { basename } from "node:path";
import type { JobEventListener } from "../../core/events.js";
import type { SampleIdentity } from "../../data/sample-identity.js";
import { findImageSourceName, getVideoSourceName } from "../../data/source-names.js";
import { findUnreadableFiles } from "../../data/unreadable-files.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { isVideoPath } from "../../media/video-probe.js";
import type { Person } from "./datasets/dataset.js";
import type { CropLoader } from "./loader.js";

export function computePersonDigest({ image, joints }: Person): string {
  return fingerprint([basename(image), JSON.stringify(joints)]);
}

/** An unlabelled image has no annotated box, so it is identified as a whole. A video is the source of its frames. */
export async function identifyUnlabelledFile(path: string, loader: CropLoader): Promise<SampleIdentity> {
  if (isVideoPath(path)) return { source: getVideoSourceName(path) };
  const [imageHash] = await loader.computeHashes(path, []);
  return { source: findImageSourceName(path), imageHash };
}

/** Decodes each image once, and keeps the identities of the people in it. */
export class PersonIdentifier {
  readonly #pendingReads = new Map<string, Promise<void>>();
  readonly #identitiesByImage = new Map<string, Map<string, SampleIdentity>>();

  constructor(private readonly loader: CropLoader) {}

  /** Reads the images of `people`. An unreadable one is no error here: `assertReadable` reports it. */
  async read(people: readonly Person[], notify: JobEventListener): Promise<void> {
    const peopleByImage = Map.groupBy(
      people.filter((person) => !this.#findIdentity(person)),
      ({ image }) => image,
    );
    const readImage = (image: string): Promise<void> => {
      const pendingRead = this.#readImage(image, peopleByImage.get(image) as Person[]);
      this.#pendingReads.set(image, pendingRead);
      return pendingRead;
    };
    await findUnreadableFiles([...peopleByImage.keys()], readImage, notify);
  }

  /** Rejects with the error of `read` for `image`, if there was one. */
  async assertReadable(image: string): Promise<void> {
    await this.#pendingReads.get(image);
  }

  /** A person in an unreadable image is identified only by the image's name. */
  getIdentity(person: Person): SampleIdentity {
    return this.#findIdentity(person) ?? { source: findImageSourceName(person.image) };
  }

  #findIdentity({ image, box }: Person): SampleIdentity | undefined {
    return this.#identitiesByImage.get(image)?.get(JSON.stringify(box));
  }

  async #readImage(image: string, people: readonly Person[]): Promise<void> {
    const boxes = people.map(({ box }) => box);
    const [imageHash, ...sampleHashes] = await this.loader.computeHashes(image, boxes);
    const identities = this.#identitiesByImage.getOrInsert(image, new Map());
    const source = findImageSourceName(image);
    for (const [index, person] of people.entries()) {
      const sampleHash = sampleHashes[index];
      // A crop with too little detail for a hash is identified by its file name and labels.
      const digest = sampleHash ? undefined : computePersonDigest(person);
      identities.set(JSON.stringify(person.box), { source, digest, sampleHash, imageHash });
    }
  }
}
