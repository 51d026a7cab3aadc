import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { z } from "zod";
import * as engine from "../dist/api/engine.js";
import * as library from "../dist/api/index.js";
import { program } from "../dist/cli/program.js";
import * as runtime from "../dist/runtime/node/index.js";
import { TASK_SPECS } from "../dist/tasks/registry.js";

const ROOT = join(import.meta.dirname, "..");
const PAGES = readdirSync(join(ROOT, "docs")).flatMap((name) => (name.endsWith(".md") ? `docs/${name}` : []));

const readText = (path) => readFileSync(join(ROOT, path), "utf8");
/** Reads a page without its fenced code blocks. */
const readProse = (page) => readText(page).replace(/^```.*?^```/gms, "");
const findCaptures = (text, pattern) => [...text.matchAll(pattern)].map(([, capture]) => capture);
const findCodeSpans = (text) => findCaptures(text, /`([^`]+)`/g);
const readLocalLinks = (page) => findCaptures(readProse(page), /\]\((?!https?:)([^)]+)\)/g);
/** Returns the anchors that GitHub generates for the headings of `page`. */
const readAnchors = (page) =>
  findCaptures(readProse(page).toLowerCase(), /^#+ (.+)/gm).map((heading) =>
    heading.replace(/[^\w -]/g, "").replaceAll(" ", "-"),
  );
/** Returns each table in `text` as its header row and body rows, each a list of cells. */
const parseTables = (text) =>
  findCaptures(text, /((?:^\|.*\n)+)/gm).map((table) =>
    findCaptures(table, /^(?![-:| ]+$)\|(.*)\|$/gm).map((row) => row.split(/(?<!\\)\|/).map((cell) => cell.trim())),
  );

test("links and their anchors resolve", () => {
  const brokenLinks = ["README.md", "CHANGELOG.md", ...PAGES].flatMap((page) =>
    readLocalLinks(page).flatMap((link) => {
      const [path, anchor] = link.split("#");
      const target = path ? join(page, "..", path) : page;
      const isValid = existsSync(join(ROOT, target)) && (!anchor || readAnchors(target).includes(anchor));
      return isValid ? [] : `${page}: ${link}`;
    }),
  );
  expect(brokenLinks).toEqual([]);
});

test("source paths in the manual exist", () => {
  const paths = PAGES.flatMap((page) =>
    findCaptures(readText(page), /(?<![\w/])((?:src|native|tests|bench|scripts)\/[\w/.-]+\.\w+)/g),
  );
  expect(paths).not.toEqual([]);
  expect(paths.filter((path) => !existsSync(join(ROOT, path)))).toEqual([]);
});

test("architecture.md lists every source directory, and the functions of its training step exist", () => {
  const [directoryTable, [, ...steps]] = parseTables(readProse("docs/architecture.md"));
  const directories = readdirSync(join(ROOT, "src")).map((name) => `src/${name}`);
  expect(findCodeSpans(directoryTable.join())).toEqual(expect.arrayContaining(directories));

  const missingNames = steps.flatMap(([, fileCell, functionCell]) => {
    const functionNames = findCaptures(readText(findCodeSpans(fileCell)[0]), /(\w+)[(<]/g);
    return findCodeSpans(functionCell).filter((name) => !functionNames.includes(name.split(".").at(-1)));
  });
  expect(missingNames).toEqual([]);
});

test("the README's table lists every page", () => {
  const table = parseTables(readProse("README.md")).at(-1).join();
  expect(PAGES.filter((page) => !table.includes(`(${page})`))).toEqual([]);
});

test("commands.md lists each command, and each of its options once", () => {
  const [[, ...commandRows], ...optionTables] = parseTables(readProse("docs/commands.md"));
  const commandNames = commandRows.map(([usage]) => /\w+/.exec(usage)[0]);
  expect(commandNames.sort()).toEqual(program.commands.map((command) => command.name()).sort());

  // The commands of an option are in the "Commands" column, or else in the table's first header cell.
  const documentedOptions = optionTables.flatMap(([[firstHeader, secondHeader], ...rows]) =>
    rows.flatMap(([flagCell, commandCell]) => {
      const names = findCodeSpans(secondHeader === "Commands" ? commandCell : firstHeader);
      return findCaptures(flagCell, /(--[\w-]+)/g).flatMap((flag) => names.map((name) => `${name} ${flag}`));
    }),
  );
  const expectedOptions = program.commands.flatMap((command) =>
    command.options.flatMap(({ long }) => (long === "--json" ? [] : `${command.name()} ${long}`)),
  );
  expect(documentedOptions.sort()).toEqual(expectedOptions.sort());
});

test.each(Object.keys(TASK_SPECS))("the manual lists the recipe keys, presets and published tables of %s", (task) => {
  const { recipeSpec, publishedTables } = TASK_SPECS[task];
  const recipePage = readProse("docs/recipes.md");
  const sections = recipePage.split("\n## ").filter((text) => new RegExp(`^(every task|${task})\n`, "i").test(text));
  const rows = sections.flatMap((section) => parseTables(section)[0]);
  // A key such as ".lr" belongs to the group of the preceding key.
  let group;
  const documentedKeys = findCodeSpans(rows.map(([keyCell]) => keyCell).join()).map((key) => {
    if (key.startsWith(".")) return group + key;
    [group] = key.split(".");
    return key;
  });
  const schemaProperties = z.toJSONSchema(recipeSpec.schema, { io: "input" }).properties;
  const expectedKeys = Object.entries(schemaProperties).flatMap(([key, { properties }]) =>
    properties ? Object.keys(properties).map((nestedKey) => `${key}.${nestedKey}`) : key,
  );
  expect(documentedKeys.sort()).toEqual(expectedKeys.sort());
  expect(findCodeSpans(recipePage)).toEqual(expect.arrayContaining(Object.keys(recipeSpec.presets)));
  expect(findCodeSpans(readProse("docs/training.md"))).toEqual(expect.arrayContaining(Object.keys(publishedTables)));
});

test.each([
  ["docs/library.md", { ...library, ...engine }],
  ["docs/deployment.md", runtime],
])("%s names every export", (page, exports) => {
  const documentedNames = findCodeSpans(readProse(page)).map((code) => code.split("(")[0]);
  expect(Object.keys(exports).filter((name) => !documentedNames.includes(name))).toEqual([]);
});

test("library.md names every member of Tensor", () => {
  const members = Object.getOwnPropertyNames(Object.getPrototypeOf(engine.tensor([0])));
  const identifiers = findCodeSpans(readProse("docs/library.md")).flatMap((code) => code.match(/\w+/g) ?? []);
  expect(members.filter((name) => !identifiers.includes(name))).toEqual(["constructor", "toString"]);
});
