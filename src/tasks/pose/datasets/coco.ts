import { statSync } from "node:fs";
import { maxBy } from "es-toolkit";
import * as z from "zod";
import { chunk, compareNatural } from "../../../core/collections.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import type { Point } from "../../../core/geometry.js";
import { sum } from "../../../core/math.js";
import { validateWithSchema } from "../../../core/validate.js";
import {
  cocoBoxSchema,
  cocoCrowdSchema,
  cocoIdSchema,
  cocoNumberSchema,
  parseQuotedNumber,
} from "../../../data/coco.js";
import { openSplitsByPath } from "../../../data/splits.js";
import { readJson } from "../../../formats/text.js";
import { SKELETONS } from "../../../runtime/pose/skeleton.js";
import { type KeypointCategory, selectCategories } from "./categories.js";
import {
  computeJointBox,
  estimateArea,
  type GroundTruthInstance,
  getLabelledJoints,
  isInsideBox,
  logNote,
  type PoseSource,
  type ReaderOptions,
} from "./dataset.js";
import { findFirstDuplicate, findSplitInPath, resolveImagePaths } from "./files.js";
import { createLabelledSplitSource, type LabelledImage } from "./labelled-images.js";
import { type AnnotatedSkeleton, createNumberedJointNames, resolveJointNames } from "./skeletons.js";
import { appendKeypointGroups, type KeypointGroup, WHOLEBODY_GROUPS } from "./wholebody.js";

interface CocoFile {
  readonly skeleton: AnnotatedSkeleton;
  readonly images: readonly LabelledImage[];
}

/** A skeleton that a category's annotations can be read with, and the keys that hold its joints, in order. */
interface KeypointLayout {
  readonly skeleton: AnnotatedSkeleton;
  readonly groups: readonly Pick<KeypointGroup, "key" | "joints">[];
}

type CocoCategory = KeypointCategory & KeypointLayout;

const imageSchema = z.object({
  id: cocoIdSchema,
  file_name: z.string().min(1, "it is empty"),
  /** COCO Annotator writes this field. Unlike its `file_name`, it includes subdirectories. */
  path: z.string().catch(""),
  width: cocoNumberSchema.nullish(),
  height: cocoNumberSchema.nullish(),
});

/** Other keys are kept, because they may hold more keypoints. */
const annotationSchema = z.looseObject({
  image_id: cocoIdSchema,
  category_id: cocoIdSchema,
  // An unlabelled joint may have any coordinates, so they are validated after its visibility flag is read.
  keypoints: z.array(z.unknown()).nullish(),
  bbox: z.preprocess((box) => (Array.isArray(box) && box.length === 0 ? null : box), cocoBoxSchema.nullish()),
  area: cocoNumberSchema.nullish(),
  iscrowd: cocoCrowdSchema,
});

const categorySchema = z.object({
  id: cocoIdSchema,
  name: cocoIdSchema.optional().catch(undefined),
  keypoints: z.array(cocoIdSchema).nullish(),
  skeleton: z.array(z.tuple([cocoNumberSchema, cocoNumberSchema])).nullish(),
});

const fileSchema = z.object({
  info: z.object({ contributor: z.string() }).optional().catch(undefined),
  images: z.array(imageSchema),
  annotations: z.array(annotationSchema),
  categories: z.array(categorySchema),
});

type Annotation = z.output<typeof annotationSchema>;
type Category = z.output<typeof categorySchema>;

const KEYPOINT_KEY_PATTERN = /kpts|keypoints/i;

const hasKeypoints = ({ keypoints }: Annotation): boolean => Boolean(keypoints?.length);

/** Lists the keys under which any of `annotations` has a non-empty array of keypoints. */
function listKeypointKeys(annotations: readonly Annotation[]): string[] {
  const keys = new Set<string>();
  for (const annotation of annotations) {
    for (const [key, value] of Object.entries(annotation)) {
      if (Array.isArray(value) && value.length > 0 && KEYPOINT_KEY_PATTERN.test(key)) keys.add(key);
    }
  }
  return [...keys];
}

/** Lists the layouts of a category whose keypoint `annotations` are given, with the default first. */
function listLayouts(category: Category, annotations: readonly Annotation[], file: string): KeypointLayout[] {
  const bodyJointCount = (annotations[0].keypoints?.length ?? 0) / 3;
  const joints = category.keypoints?.length ? category.keypoints : createNumberedJointNames(bodyJointCount);
  // The joint indices of limbs are one-based in COCO, but some tools write zero-based ones.
  const indexBase = category.skeleton?.flat().includes(0) ? 0 : 1;
  const limbs = category.skeleton?.map(([from, to]) => [from - indexBase, to - indexBase] as const);
  const createLayout = (key: string, names: readonly string[]): KeypointLayout => ({
    skeleton: { joints: names, limbs },
    groups: [{ key, joints: names }],
  });
  const keys = listKeypointKeys(annotations);
  const body = createLayout("keypoints", joints.slice(0, bodyJointCount));

  // Human-Art names 21 joints, and has the first 17 in "keypoints" and all of them in "keypoints_21".
  const extendedKey = `keypoints_${joints.length}`;
  if (keys.includes(extendedKey)) return [body, createLayout(extendedKey, joints)];

  const extraGroups = WHOLEBODY_GROUPS.filter(({ key }) => keys.includes(key));
  const extraJointCount = sum(extraGroups.map((group) => group.joints.length));
  const hasWholeBodyNames = [bodyJointCount, bodyJointCount + extraJointCount].includes(joints.length);
  // A converter may have concatenated the groups into "keypoints", and kept their keys.
  const isConcatenated = bodyJointCount === SKELETONS.coco.joints.length + extraJointCount;
  if (extraGroups.length === 0 || !hasWholeBodyNames || isConcatenated) return [createLayout("keypoints", joints)];
  const skeleton = appendKeypointGroups(body.skeleton, extraGroups, file);
  return [{ skeleton, groups: [...body.groups, ...extraGroups] }, body];
}

/** Selects the largest of `layouts` that the expected number of joints covers, or else the default. */
function selectLayout(layouts: readonly KeypointLayout[], options: ReaderOptions): KeypointLayout {
  const { skeleton, jointCount = skeleton?.joints.length ?? 0, legacyConventions } = options;
  const countJoints = (layout: KeypointLayout): number => layout.skeleton.joints.length;
  const candidates = layouts.filter(({ groups }) => !legacyConventions || groups.length === 1);
  return (
    maxBy(
      candidates.filter((layout) => countJoints(layout) <= jointCount),
      countJoints,
    ) ?? candidates[0]
  );
}

/** Returns the categories that have keypoint annotations. */
function parseCategories(
  annotations: readonly Annotation[],
  categories: readonly Category[],
  file: string,
  options: ReaderOptions,
): CocoCategory[] {
  const annotationsByCategoryId = Map.groupBy(annotations.filter(hasKeypoints), ({ category_id }) => category_id);
  return [...annotationsByCategoryId].map(([id, categoryAnnotations]) => {
    const category = categories.find((candidate) => candidate.id === id);
    if (!category)
      throw new UserError(`${file}: annotations have the undefined category_id ${id}. Add it to "categories".`);
    return {
      id,
      name: category.name ?? id,
      ...selectLayout(listLayouts(category, categoryAnnotations, file), options),
    };
  });
}

/** Parses the joints of one group. `location` identifies the annotation in error messages. */
function parseJoints(
  annotation: Annotation,
  { key, joints: jointNames }: KeypointLayout["groups"][number],
  location: string,
): (Point | null)[] {
  const values = annotation[key];
  if (!Array.isArray(values) || values.length === 0) return jointNames.map(() => null);
  if (values.length !== 3 * jointNames.length) {
    throw new UserError(
      `${location} has ${values.length} keypoint values in "${key}", expected ${3 * jointNames.length}. ` +
        `Provide x, y and a visibility flag for each of ${jointNames.length} joints.`,
    );
  }
  return chunk(values.map(parseQuotedNumber), 3).map(([x, y, visibility], jointIndex) => {
    if (typeof visibility === "number" && visibility <= 0) return null;
    if (typeof visibility === "number" && typeof x === "number" && typeof y === "number") return { x, y };
    throw new UserError(
      `${location} has ${JSON.stringify([x, y, visibility])} for joint ${jointNames[jointIndex]}. ` +
        "Provide three numbers: x, y and a visibility flag.",
    );
  });
}

function parseInstance(annotation: Annotation, { groups }: KeypointLayout, location: string): GroundTruthInstance {
  const { bbox, area, iscrowd } = annotation;
  const joints = groups.flatMap((group) => parseJoints(annotation, group, location));
  const crowd = Boolean(iscrowd);
  if (bbox && bbox.width + bbox.height > 0) return { joints, box: bbox, area: area ?? estimateArea(bbox), crowd };

  // COCO Annotator writes zeros for the box and area of an instance that has keypoints but no segmentation.
  const box = computeJointBox(joints);
  return { joints, box, area: area || estimateArea(box), crowd };
}

/** Logs the keys of `annotations` that hold keypoints but are not in `layout`. */
function logUnreadKeys(
  annotations: readonly Annotation[],
  layout: KeypointLayout,
  file: string,
  options: ReaderOptions,
): void {
  const readKeys = ["keypoints", ...layout.groups.map(({ key }) => key)];
  const unreadKeys = listKeypointKeys(annotations).filter((key) => !readKeys.includes(key));
  if (unreadKeys.length === 0) return;
  const jointCount = layout.skeleton.joints.length;
  logNote(options, `${file}: reading ${jointCount} joints, and not the keypoints in ${unreadKeys.join(", ")}.`);
}

/** Logs the categories of `boxAnnotations`, none of whose annotations has keypoints. */
function logBoxCategories(
  boxAnnotations: readonly Annotation[],
  categories: readonly Category[],
  file: string,
  options: ReaderOptions,
): void {
  const namesById = new Map(categories.map(({ id, name }) => [id, name]));
  const counts = [...Map.groupBy(boxAnnotations, ({ category_id }) => category_id)].map(
    ([id, { length }]) => `${namesById.get(id) ?? `category ${id}`} (${length})`,
  );
  if (counts.length === 0) return;
  logNote(
    options,
    `${file}: not reading the annotations of categories without keypoints: ${formatTruncatedList(counts)}.`,
  );
}

/**
 * Label Studio's COCO export merges all the keypoints of an image into one pose, and writes boxes separately. Marks as
 * invalid each image with more person boxes than poses. The person category is the one whose boxes hold most joints.
 */
function markMergedPoses(
  images: readonly LabelledImage[],
  boxAnnotations: readonly Annotation[],
  file: string,
): LabelledImage[] {
  const jointsByImageId = new Map(
    images.map(({ id, instances }) => [id, instances.flatMap(({ joints }) => getLabelledJoints(joints))]),
  );
  const countJoints = ({ image_id, bbox }: Annotation): number =>
    jointsByImageId.get(image_id)?.filter((joint) => bbox && isInsideBox(joint, bbox)).length ?? 0;
  const boxesByCategory = [...Map.groupBy(boxAnnotations, ({ category_id }) => category_id).values()];
  const candidates = boxesByCategory.filter((boxes) => boxes.some(countJoints));
  const personBoxes = maxBy(candidates, (boxes) => sum(boxes.map(countJoints))) ?? [];
  const boxesByImageId = Map.groupBy(personBoxes, ({ image_id }) => image_id);
  return images.map((image) => {
    const boxCount = boxesByImageId.get(image.id)?.length ?? 0;
    if (image.instances.length !== 1 || boxCount <= 1) return image;
    const error =
      `${file}: ${image.image} has ${boxCount} boxes but one pose, because Label Studio's COCO export merges the ` +
      "keypoints of all people in an image. Use its JSON or YOLO export, which keeps people apart.";
    return { ...image, error };
  });
}

/** Reads a COCO keypoint file without opening any image. Returns undefined if it has no keypoint annotations. */
async function readCocoFile(file: string, options: ReaderOptions): Promise<CocoFile | undefined> {
  const { info, images, annotations, categories } = validateWithSchema(fileSchema, await readJson(file), file);
  const keypointCategories = parseCategories(annotations, categories, file, options);
  if (keypointCategories.length === 0) return undefined;
  const selectedCategories = selectCategories(keypointCategories, options, file);
  const selectedById = new Map(selectedCategories.map((category) => [category.id, category]));
  const keypointCategoryIds = new Set(keypointCategories.map(({ id }) => id));
  const boxAnnotations = annotations.filter(({ category_id }) => !keypointCategoryIds.has(category_id));
  logBoxCategories(boxAnnotations, categories, file, options);
  logUnreadKeys(
    annotations.filter(({ category_id }) => selectedById.has(category_id)),
    selectedCategories[0],
    file,
    options,
  );

  const duplicateId = findFirstDuplicate(images.map(({ id }) => id));
  if (duplicateId) throw new UserError(`${file}: two images have the id ${duplicateId}. Make the ids unique.`);
  const instancesByImageId = new Map<string, GroundTruthInstance[]>(images.map(({ id }) => [id, []]));
  for (const [index, annotation] of annotations.entries()) {
    const category = selectedById.get(annotation.category_id);
    if (!category) continue;
    const location = `${file}: "annotations[${index}]"`;
    const instances = instancesByImageId.get(annotation.image_id);
    if (!instances) {
      throw new UserError(`${location} has the undefined image_id ${annotation.image_id}. Add it to "images".`);
    }
    instances.push(parseInstance(annotation, category, location));
  }

  // COCO Annotator's paths have the form /datasets/NAME/…
  const imageNames = images.map(({ file_name, path }) => /^\/datasets\/[^/]+\/(.+)/.exec(path)?.[1] ?? file_name);
  const imagePaths = resolveImagePaths(file, imageNames);
  const isLabelStudioExport = info?.contributor === "Label Studio";
  const categoryIds = selectedById.size < keypointCategories.length ? [...selectedById.keys()] : undefined;
  const labelledImages = images.map(({ id, width, height }, index) => ({
    id,
    image: imagePaths[index],
    categoryIds,
    instances: instancesByImageId.get(id) ?? [],
    annotatedSize: width && height ? { width, height } : undefined,
    // Label Studio reads the size from the file, but takes labels from a browser, which applies the EXIF orientation.
    hasOrientedLabels: isLabelStudioExport,
  }));
  // pycocotools breaks ties between scores by the order of image ids.
  labelledImages.sort((a, b) => compareNatural(a.id, b.id));
  const mayMergePoses = isLabelStudioExport && !options.legacyConventions;
  return {
    skeleton: selectedCategories[0].skeleton,
    images: mayMergePoses ? markMergedPoses(labelledImages, boxAnnotations, file) : labelledImages,
  };
}

/** Loads COCO keypoint `files`, one for each split. A test file with no keypoint annotations is logged and left out. */
export async function loadCocoSource(files: readonly string[], options: ReaderOptions): Promise<PoseSource> {
  const contentsByFile = new Map<string, CocoFile>();
  async function readLabelledFile(file: string): Promise<CocoFile> {
    const content = contentsByFile.get(file) ?? (await readCocoFile(file, options));
    if (content) return content;
    throw new UserError(
      `${file}: has no keypoint annotations. Label people with a skeleton, and export as COCO keypoints.`,
    );
  }

  const testFile = files.length > 1 ? files.find((file) => findSplitInPath(file) === "test") : undefined;
  if (testFile) {
    const content = await readCocoFile(testFile, options);
    if (content) contentsByFile.set(testFile, content);
    else logNote(options, `${testFile}: the test split is left out, because it has no keypoint annotations.`);
  }
  const labelledFiles = files.filter((file) => file !== testFile || contentsByFile.has(file));

  // Every file defines the skeleton, and the official training file takes seconds to parse, so read the smallest.
  const [smallestFile] = labelledFiles.toSorted((a, b) => statSync(a).size - statSync(b).size);
  const reference = await readLabelledFile(smallestFile);
  contentsByFile.set(smallestFile, reference);
  const skeleton = resolveJointNames(reference.skeleton, options.skeleton, smallestFile);

  async function readImages(file: string): Promise<readonly LabelledImage[]> {
    const content = await readLabelledFile(file);
    if (String(content.skeleton.joints) === String(reference.skeleton.joints)) return content.images;
    throw new UserError(`${file}: its joints differ from those of ${smallestFile}. Export both with one skeleton.`);
  }

  const splits = openSplitsByPath(labelledFiles, (file) =>
    createLabelledSplitSource(() => readImages(file), skeleton, file, options),
  );
  return { layout: "COCO", skeleton, splits };
}
