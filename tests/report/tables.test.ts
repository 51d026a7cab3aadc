import { expect, test } from "vitest";
import { formatTable } from "../../src/report/tables.js";

test("formatTable right-aligns numbers, even with 150,000 rows", () => {
  const lines = formatTable([["name", "distance"], ...Array(150_000).fill(["a", "1.5"])]).split("\n");
  expect([lines[0], lines[150_000]]).toEqual(["name  distance", "a          1.5"]);
});
