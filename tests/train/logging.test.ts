import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { BinaryReader } from "@bufbuild/protobuf/wire";
import { expect, test } from "vitest";
import { encodeScalarEvent } from "../../src/formats/tfevents.js";
import { MetricsLogger } from "../../src/train/logging.js";
import { createTempDirectory } from "../support/temp-directory.js";

/** Decodes a protobuf message to [field number, value] pairs. */
function decodeFields(bytes) {
  const reader = new BinaryReader(bytes);
  const fields = [];
  while (reader.pos < reader.len) {
    const [field, type] = reader.tag();
    fields.push([field, reader[{ 0: "uint32", 1: "double", 2: "bytes", 5: "float" }[type]]()]);
  }
  return fields;
}

/** Returns each scalar of an event file, as "step tag value". */
function readScalars(path) {
  const file = readFileSync(path);
  const scalars = [];
  for (let offset = 0; offset < file.length; offset += 16 + file.readUInt32LE(offset)) {
    const { 2: step, 5: summary } = Object.fromEntries(
      decodeFields(file.subarray(offset + 12, offset + 12 + file.readUInt32LE(offset))),
    );
    const values = decodeFields(summary ?? new Uint8Array()).map(([, value]) =>
      Object.fromEntries(decodeFields(value)),
    );
    scalars.push(...values.map(({ 1: tag, 2: value }) => `${step} ${Buffer.from(tag)} ${value}`));
  }
  return scalars;
}

test("encodeScalarEvent matches the bytes of TensorBoard's writer", () => {
  const event = encodeScalarEvent(new Date(1_700_000_000_500), 300, { "loss/é": 0.25, lr: 2e-3 });
  expect(Buffer.from(event).toString("hex")).toBe(
    "290000000000000037ff5f000900002040fc54d94110ac022a1b0a0e0a076c6f73732fc3a9150000803e0a090a026c72156f12033b72561af6",
  );
});

test("MetricsLogger mirrors the log to TensorBoard, and drops the steps after the checkpoint on resume", () => {
  const directory = createTempDirectory();
  const log = join(directory, "log.jsonl");
  const unrelatedFile = "events.out.tfevents.1.other-host";
  const createStepEntry = (step, loss) => ({ type: "step", step, lr: 0.5, loss, terms: { labels: loss } });
  writeFileSync(join(directory, unrelatedFile), "");
  const first = new MetricsLogger(log, 0);
  first.write({ type: "note", text: "hello" });
  first.write(createStepEntry(10, 3));
  first.write({ type: "validation", step: 10, metrics: { pck: 40 } });
  const checkpointBytes = first.byteLength;
  first.write(createStepEntry(20, 99));

  const resumed = new MetricsLogger(log, checkpointBytes);
  resumed.write(createStepEntry(20, 2));
  resumed.write({ type: "result", selectedStep: 10, split: "test", samples: 3, metrics: { pck: 50 }, breakdown: {} });
  const [firstFile, eventFile, ...rest] = readdirSync(directory).sort();
  expect([firstFile, rest]).toEqual([unrelatedFile, ["log.jsonl"]]);
  expect(readScalars(join(directory, eventFile))).toEqual([
    ...["10 loss 3", "10 loss/labels 3", "10 lr 0.5", "10 validation/pck 40"],
    ...["20 loss 2", "20 loss/labels 2", "20 lr 0.5", "10 result/pck 50"],
  ]);
});
