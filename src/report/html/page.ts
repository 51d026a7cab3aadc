import { mapValues } from "../../core/collections.js";
import { escapeXml } from "../../core/markup.js";
import type { Metrics } from "../../core/metrics.js";

/** Escaped HTML. Only the type is exported, so that other modules can create it only with `html`. */
export class Markup {
  constructor(readonly text: string) {}
}

export type Content = Markup | string | number | false | undefined | readonly Content[];

function serializeContent(content: Content): string {
  if (content instanceof Markup) return content.text;
  if (typeof content === "object") return content.map(serializeContent).join("");
  if (typeof content === "number") return String(Number(content.toFixed(2)));
  return content ? content.split("\n").map(escapeXml).join("\n") : "";
}

/** A template tag that escapes every interpolated string, for use in element content or in a quoted attribute. */
export function html(parts: TemplateStringsArray, ...contents: Content[]): Markup {
  return new Markup(parts.map((part, index) => part + serializeContent(contents[index])).join(""));
}

/** The series colors .c0 to .c6 are the Okabe-Ito palette, which is safe for color-blind readers. */
const STYLESHEET = html`<style>
:root { color-scheme: light dark; --background: #f5f6f7; --card: #fff; --text: #1b1f23; --muted: #57606a; --border: #dfe2e5;
  --blue: #0072b2; --orange: #d55e00; font: 15px/1.45 system-ui, sans-serif }
@media (prefers-color-scheme: dark) {
  :root { --background: #111418; --card: #1b1f24; --text: #e6e9ec; --muted: #a3acb6; --border: #343b43; --blue: #56b4e9 }
}
.c0 { color: var(--blue) } .c1 { color: #e69f00 } .c2 { color: #009e73 } .c3 { color: #cc79a7 }
.c4 { color: var(--text) } .c5 { color: var(--orange) } .c6 { color: #8a8f98 }
body { max-width: 1160px; margin: auto; padding: 12px 12px 40px; background: var(--background); color: var(--text);
  overflow-wrap: anywhere }
h1 { margin: 12px 0 0; font-size: 1.6rem } h2 { margin: 28px 0 8px; font-size: 1.2rem }
h3 { margin: 0 0 8px; font-size: 1rem } h4 { margin: 10px 0 4px; font-size: .9rem }
a { color: var(--blue) } p { margin: 6px 0 }
figcaption, .placeholder { margin-top: 8px; color: var(--muted); font-size: .87rem }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)); gap: 12px }
figure { min-width: 0; margin: 0; padding: 12px; border: 1px solid var(--border); border-radius: 8px; background: var(--card) }
.wide { grid-column: 1 / -1 }
ul.legend, ul.image-grid, dl { display: flex; flex-wrap: wrap; gap: 4px 14px; margin: 0; padding: 0; list-style: none }
dl { gap: 8px 28px } dt { color: var(--muted); font-size: .87rem } dd { margin: 0; font-size: 1.4rem; font-weight: 600 }
.small dd { font-size: 1rem }
pre { margin: 0; white-space: pre-wrap; font-size: .85rem } summary { margin-top: 20px; cursor: pointer }

svg path, svg polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round }
svg .bubble { fill: currentColor; fill-opacity: .2; stroke: none }
svg .marker { fill: currentColor; stroke: var(--card); stroke-width: .6 }
svg .gridline { stroke: var(--border); stroke-width: 1 }
svg text { fill: var(--muted); font-size: 11px; text-anchor: middle } svg .end { text-anchor: end }
.chart { display: block; width: 100%; overflow: visible }
ul.legend { margin-top: 6px; font-size: .87rem } .legend svg { width: 30px; margin-right: 5px }

.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 4px 10px; text-align: right } th:first-child { text-align: left }
.data-table { width: 100% } .data-table td { white-space: nowrap } .data-table tr + tr { border-top: 1px solid var(--border) }
.matrix th { max-width: 12em; padding: 3px 6px; font-weight: 400; overflow-wrap: break-word }
.matrix th[scope=row] { text-align: right } .matrix th[scope=col] { text-align: center; vertical-align: bottom }
.matrix span { display: inline-block; max-height: 12em; writing-mode: vertical-rl; rotate: 180deg; text-align: left }
.matrix .correct, .matrix .incorrect { min-width: 2.3em; height: 2.3em; padding: 0; border: 1px solid var(--border); text-align: center;
  background: color-mix(in srgb, var(--tint) calc(var(--fraction) * 55%), transparent) }
.correct { --tint: var(--blue); font-weight: 600 } .incorrect { --tint: var(--orange) }

ul.image-grid { gap: 8px; color: var(--muted); font-size: .8rem }
.image-grid li { width: min(calc(var(--aspect) * 133px), 100%); position: relative }
.image-grid div { position: relative } .image-grid img { display: block; width: 100%; height: auto; border-radius: 4px }
.image-grid svg { position: absolute; inset: 0; width: 100%; height: 100% }
.image-grid path { stroke-width: 2; stroke-linecap: round; vector-effect: non-scaling-stroke }
.image-grid .joints { stroke-width: 5 } .image-grid .outline { stroke: #000a; stroke-width: 3.5 }
.predicted { color: #e69f00 } .ground-truth { color: #56b4e9 }
.bar { height: 10px; margin: 4px 0 2px; background: linear-gradient(90deg, var(--blue) calc(var(--fraction) * 100%), var(--border) 0) }
</style>`;

/** Identifies a generated report, which may be overwritten because it can be generated again. */
export const REPORT_GENERATOR_TAG = html`<meta name="generator" content="lissom">`;

/** Renders a self-contained HTML document. Its content security policy forbids scripts and network requests. */
export function renderPage(title: string, body: Content): string {
  return html`<!doctype html>
<html lang="en"><head><meta charset="utf-8">${REPORT_GENERATOR_TAG}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,"><title>${title} · lissom</title>${STYLESHEET}</head>
<body><h1>${title}</h1>${body}</body></html>
`.text;
}

/** Renders a grid of `cards` under a heading, or nothing if all of them are empty. */
export function renderSection(title: string, cards: readonly Content[]): Content {
  return cards.some(Boolean) && html`<section><h2>${title}</h2><div class="cards">${cards}</div></section>`;
}

export function renderCard(
  title: string,
  content: Content,
  caption?: string,
  width: "wide" | "narrow" = "wide",
): Markup {
  const footer = caption && html`<figcaption>${caption}</figcaption>`;
  return html`<figure class="${width}"><h3>${title}</h3>${content}${footer}</figure>`;
}

/** Renders a table in which the first cell of each row is the row's heading. */
export function renderTable(headings: readonly string[], rows: readonly (readonly Content[])[]): Markup {
  const body = rows.map(
    ([name, ...cells]) => html`<tr><th scope="row">${name}</th>${cells.map((cell) => html`<td>${cell}</td>`)}</tr>`,
  );
  const headerCells = headings.map((text) => html`<th scope="col">${text}</th>`);
  return html`<div class="scroll"><table class="data-table"><tr>${headerCells}</tr>${body}</table></div>`;
}

export function renderDefinitionList(values: Readonly<Record<string, string>>, size: "large" | "small"): Markup {
  const items = Object.entries(values).map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`);
  return html`<dl class="${size}">${items}</dl>`;
}

export function renderMetricList(metrics: Metrics, size: "large" | "small"): Markup {
  const values = mapValues(metrics, (value) => value.toFixed(2));
  return renderDefinitionList(values, size);
}
