// lissom's half of flow_oracle.py. Reads gray frames as float32 [N, H, W], and writes their flow as [N − 1, 2, H, W].
import { readFileSync, writeFileSync } from "node:fs";
import { opticalFlow, tensor } from "lissom/engine";

const [source, target, ...shape] = process.argv.slice(2);
const frames = tensor(new Float32Array(new Uint8Array(readFileSync(source)).buffer), shape.map(Number));
writeFileSync(target, opticalFlow(frames.slice(0, 0, -1), frames.slice(0, 1)).read().data);
