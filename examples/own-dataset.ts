// POSES=poses.jsonl lissom train pose --data examples/own-dataset.ts
// Each line is one person: {"picture": "a.jpg", "split": "train", "joints": {"left_wrist": [31, 80], …}}
import { readFile } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import { UserError } from "lissom";
import { boundingBox, makeSkeleton, type Person, type PoseDataset, poseSplit, scaleBox } from "lissom/engine";

interface PoseRecord {
  picture: string;
  split: "train" | "test";
  joints: Record<string, [number, number] | undefined>;
}

/** Poses as an app might log them. A joint that a line leaves out is neither trained on nor scored. */
export default async function openLoggedPoses(): Promise<PoseDataset> {
  const file = process.env.POSES;
  if (!file) throw new UserError("Set POSES to the path of a .jsonl file of poses.");
  const text = await readFile(file, "utf8");
  const lines = text.split("\n").flatMap((line): PoseRecord[] => (line.trim() ? [JSON.parse(line.trim())] : []));
  const skeleton = makeSkeleton({ joints: [...new Set(lines.flatMap(({ joints }) => Object.keys(joints)))] }, file);

  function toPerson({ picture: imagePath, joints: jointsByName }: PoseRecord): Person {
    const joints = skeleton.joints.map((name) =>
      jointsByName[name] ? { x: jointsByName[name][0], y: jointsByName[name][1] } : null,
    );
    const box = scaleBox(boundingBox(joints.filter((joint) => joint !== null)), 1.4);
    return { image: resolve(dirname(file as string), imagePath), box, joints };
  }
  const createSplitReader = (name: PoseRecord["split"]) => async () =>
    poseSplit(lines.filter(({ split }) => split === name).map(toPerson), skeleton);
  return { layout: "Logged", skeleton, splits: { train: createSplitReader("train"), test: createSplitReader("test") } };
}
