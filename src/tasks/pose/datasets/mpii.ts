import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import * as z from "zod";
import { UserError } from "../../../core/errors.js";
import { type Box, computeDistance, type Point } from "../../../core/geometry.js";
import { range } from "../../../core/math.js";
import { countElements, formatShape, isSameShape, type Shape } from "../../../core/ndarray.js";
import { validateWithSchema } from "../../../core/validate.js";
import { inferSplitFromPath, openSplitsByPath } from "../../../data/splits.js";
import { getMatArray, readMat } from "../../../formats/mat.js";
import { readJson } from "../../../formats/text.js";
import { SKELETONS } from "../../../runtime/pose/skeleton.js";
import type { Person, PoseSource, PoseSplit, PoseTarget, SplitSource } from "./dataset.js";
import { resolveImagePaths } from "./files.js";
import { createPckSplit } from "./protocols.js";

/** MPII's pixel coordinates are one-based, as in MATLAB. */
const MPII_ORIGIN = 1;
const JOINT_COUNT = SKELETONS.mpii.joints.length;
/** PCKh's head size is this fraction of the diagonal of the head box. */
const HEAD_SIZE_FACTOR = 0.6;

const pointSchema = z.tuple([z.number(), z.number()]);

const annotationSchema = z.object({
  image: z.string().min(1, "it is empty"),
  center: pointSchema,
  scale: z.number().positive(),
  // An unlabelled joint may have any coordinates, so they are validated after its visibility flag is read.
  joints: z.array(z.unknown()).length(JOINT_COUNT),
  joints_vis: z.array(z.number()).length(JOINT_COUNT),
});

/** Reads `gt_valid.mat`. The last axis of each of its arrays indexes people. */
async function readMpiiTargets(file: string): Promise<PoseTarget[]> {
  const variables = await readMat(file);
  const personCount = getMatArray(variables, "jnt_missing", file).shape[1];

  function getVariable(name: string, shapePerPerson: Shape): Float64Array {
    const { shape, data } = getMatArray(variables, name, file);
    const hasExpectedShape =
      isSameShape(shape.slice(0, shapePerPerson.length), shapePerPerson) &&
      data.length === personCount * countElements(shapePerPerson);
    if (hasExpectedShape) return data;
    const expectedShape = formatShape([...shapePerPerson, personCount]);
    throw new UserError(`${file}: "${name}" has shape ${formatShape(shape)}. Save it as ${expectedShape}.`);
  }

  const missingFlags = getVariable("jnt_missing", [JOINT_COUNT]);
  const positions = getVariable("pos_gt_src", [JOINT_COUNT, 2]);
  const headCorners = getVariable("headboxes_src", [2, 2]);
  return range(personCount).map((personIndex) => {
    const getPoint = (data: Float64Array, row: number): Point => ({
      x: data[2 * row * personCount + personIndex] - MPII_ORIGIN,
      y: data[(2 * row + 1) * personCount + personIndex] - MPII_ORIGIN,
    });
    return {
      joints: range(JOINT_COUNT).map((jointIndex) =>
        missingFlags[jointIndex * personCount + personIndex] ? null : getPoint(positions, jointIndex),
      ),
      headSize: HEAD_SIZE_FACTOR * computeDistance(getPoint(headCorners, 0), getPoint(headCorners, 1)),
    };
  });
}

/** MPII's boxes often exclude the feet, so the benchmark's code shifts them down and enlarges them. */
function computeBox({ center: [x, y], scale }: z.output<typeof annotationSchema>): Box {
  // A center of −1 means that it is unknown, and such a box is not adjusted.
  const isCenterKnown = x !== -1;
  const yShift = isCenterKnown ? 15 * scale : 0;
  const paddingFactor = isCenterKnown ? 1.25 : 1;
  const size = 200 * scale * paddingFactor;
  return { center: { x: x - MPII_ORIGIN, y: y + yShift - MPII_ORIGIN }, width: size, height: size };
}

async function readPeople(file: string): Promise<Person[]> {
  const annotations = validateWithSchema(z.array(annotationSchema), await readJson(file), file);
  const imageNames = annotations.map(({ image }) => image);
  const imagePaths = resolveImagePaths(file, imageNames);
  return annotations.map((annotation, index) => {
    const joints = annotation.joints.map((value, jointIndex) => {
      if (annotation.joints_vis[jointIndex] <= 0) return null;
      const [x, y] = validateWithSchema(pointSchema, value, `${file}: "[${index}].joints[${jointIndex}]"`);
      return { x: x - MPII_ORIGIN, y: y - MPII_ORIGIN };
    });
    return { image: imagePaths[index], box: computeBox(annotation), joints };
  });
}

/** Returns the official ground truth, with head sizes, if it is beside a validation `file`; otherwise `people`. */
async function resolveTargets(people: readonly Person[], file: string): Promise<readonly PoseTarget[]> {
  const groundTruthFile = join(dirname(file), "gt_valid.mat");
  if (inferSplitFromPath(file) !== "validation" || !existsSync(groundTruthFile)) return people;
  const targets = await readMpiiTargets(groundTruthFile);
  if (targets.length === people.length) return targets;
  throw new UserError(
    `${groundTruthFile}: has ${targets.length} people, but ${file} has ${people.length}. ` +
      "Use files of the same split, or remove gt_valid.mat to score without head boxes.",
  );
}

function createSplitSource(file: string): SplitSource {
  return {
    async read(): Promise<PoseSplit> {
      const people = await readPeople(file);
      return createPckSplit(people, await resolveTargets(people, file), SKELETONS.mpii);
    },
    readGroundTruth: async () => ({ targets: await resolveTargets(await readPeople(file), file), origin: MPII_ORIGIN }),
  };
}

/** Creates the source of MPII's JSON `files`, one for each split. */
export function createMpiiSource(files: readonly string[]): PoseSource {
  return { layout: "MPII", skeleton: SKELETONS.mpii, splits: openSplitsByPath(files, createSplitSource) };
}

/** Creates a source from MPII's validation ground truth alone, which is enough to score a prediction file. */
export function createMpiiGroundTruthSource(file: string): PoseSource {
  const message = `${file}: has no image paths, so it can only score predictions. Pass the directory with annot/valid.json.`;
  const validation: SplitSource = {
    read: () => Promise.reject(new UserError(message)),
    readGroundTruth: async () => ({ targets: await readMpiiTargets(file), origin: MPII_ORIGIN }),
  };
  return { layout: "MPII", skeleton: SKELETONS.mpii, splits: { validation } };
}
