// Creates splits from labels in pixels, whose frame may precede or follow an image's EXIF orientation.

import { UserError } from "../../../core/errors.js";
import { type Affine, type Size, transformPoint } from "../../../core/geometry.js";
import type { FileErrors } from "../../../data/unreadable-files.js";
import type { ImageHeader } from "../../../media/images.js";
import type { Skeleton } from "../../../runtime/pose/skeleton.js";
import {
  type AnnotatedImage,
  type GroundTruthInstance,
  isScoredInstance,
  type ReaderOptions,
  type SplitSource,
} from "./dataset.js";
import { getOrientedSize, readCollectingErrors, readValidHeaders } from "./files.js";
import { createApSplit, type SizedImage } from "./protocols.js";

export interface LabelledImage extends AnnotatedImage {
  /** The width and height in the annotation file, if it has them. */
  readonly annotatedSize?: Size;
  /** Whether the labels are in the EXIF-oriented frame even if `annotatedSize` is the stored size. */
  readonly hasOrientedLabels?: boolean;
  /** The error message, if the image's labels are invalid. */
  readonly error?: string;
}

function isSameSize(a: Size, b: Size): boolean {
  return a.width === b.width && a.height === b.height;
}

/** Returns the transform from stored to oriented pixels, for the EXIF orientations that swap width and height. */
function getOrientationAffine({ orientation, storedSize }: ImageHeader): Affine {
  const maxX = storedSize.width - 1;
  const maxY = storedSize.height - 1;
  const affineByOrientation: Record<number, Affine> = {
    5: [0, 1, 0, 1, 0, 0],
    6: [0, -1, maxY, 1, 0, 0],
    7: [0, -1, maxY, -1, 0, maxX],
    8: [0, 1, 0, -1, 0, maxX],
  };
  return affineByOrientation[orientation];
}

/** Applies an `affine` that swaps the x and y axes to an instance's joints and box. */
function orientInstance({ joints, box, ...rest }: GroundTruthInstance, affine: Affine): GroundTruthInstance {
  return {
    ...rest,
    joints: joints.map((joint) => joint && transformPoint(affine, joint)),
    box: { center: transformPoint(affine, box.center), width: box.height, height: box.width },
  };
}

/** Converts labels to the EXIF-oriented frame. `annotatedSize` determines which frame they were annotated in. */
function applyExifOrientation(
  { annotatedSize, hasOrientedLabels, ...image }: LabelledImage,
  header: ImageHeader | undefined,
  file: string,
): SizedImage {
  if (!header || !annotatedSize) return { ...image, size: annotatedSize ?? getOrientedSize(header) };
  const size = header.orientedSize;
  if (isSameSize(annotatedSize, size)) return { ...image, size };
  if (isSameSize(annotatedSize, header.storedSize)) {
    if (hasOrientedLabels) return { ...image, size };
    const affine = getOrientationAffine(header);
    return { ...image, size, instances: image.instances.map((instance) => orientInstance(instance, affine)) };
  }
  throw new UserError(
    `${file}: ${image.image} was labelled at ${annotatedSize.width}×${annotatedSize.height}, but is ` +
      `${size.width}×${size.height}. Use the images that were labelled, or correct "width" and "height".`,
  );
}

/** Creates the readers of a split whose images `readImages` reads from `file`. */
export function createLabelledSplitSource(
  readImages: () => Promise<readonly LabelledImage[]>,
  skeleton: Skeleton,
  file: string,
  options: ReaderOptions,
): SplitSource {
  async function readValidImages(fileErrors: FileErrors): Promise<LabelledImage[]> {
    const images = await readImages();
    for (const { image, error } of images) if (error) fileErrors.set(image, error);
    return images.filter(({ error }) => !error);
  }
  return {
    async read(fileErrors) {
      const images = await readValidImages(fileErrors);
      const getPath = ({ image }: LabelledImage): string => image;
      const imagesWithPeople = images.filter(({ instances }) => instances.some(isScoredInstance));
      const headers = await readValidHeaders(imagesWithPeople.map(getPath));
      const orientImage = (image: LabelledImage): SizedImage =>
        applyExifOrientation(image, headers.get(image.image), file);
      const orientedImages = await readCollectingErrors(images, getPath, orientImage, fileErrors);
      return createApSplit(orientedImages, skeleton, file, fileErrors, options);
    },
    readGroundTruth: async (fileErrors) => ({ images: await readValidImages(fileErrors) }),
  };
}
