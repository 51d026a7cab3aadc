import type { Point } from "../../core/geometry.js";
import { sum } from "../../core/math.js";
import type { ConfusionMatrix, GridImage, ImageGrid, ReportFigure } from "../../core/report-data.js";
import { renderChart } from "./charts.js";
import { type Content, html, type Markup, renderCard } from "./page.js";

function renderConfusionMatrix({ columns, counts }: ConfusionMatrix): Markup {
  const rows = counts.map((rowCounts, rowIndex) => {
    const rowTotal = sum(rowCounts);
    const cells = rowCounts.map((count, columnIndex) => {
      const className = rowIndex === columnIndex ? "correct" : "incorrect";
      return html`<td class="${className}" style="--fraction:${count / rowTotal || 0}">${count > 0 && count}</td>`;
    });
    return html`<tr><th scope="row">${columns[rowIndex]}</th>${cells}</tr>`;
  });
  const headings = columns.map((name) => html`<th scope="col"><span>${name}</span></th>`);
  return html`<div class="scroll"><table class="matrix"><tr><td></td>${headings}</tr>${rows}</table></div>`;
}

/** Returns the SVG path data of a line segment, or undefined if an endpoint is missing or not finite. */
function renderLineSegment(from?: Point | null, to?: Point | null): Markup | undefined {
  if (!from || !to || !Number.isFinite(from.x + from.y + to.x + to.y)) return undefined;
  return html`M${from.x} ${from.y}L${to.x} ${to.y}`;
}

/** Renders the ground truth skeleton, and the predicted skeleton over it. */
function renderPoseOverlay({ joints, limbs }: NonNullable<GridImage["pose"]>): Markup {
  const renderSkeleton = (points: readonly (Point | null)[], className: string): Markup => {
    // A zero-length segment renders as a dot, which also shows joints that belong to no limb.
    const dots = points.map((point) => renderLineSegment(point, point));
    const lines = limbs.map(([from, to]) => renderLineSegment(points[from], points[to]));
    return html`<path class="outline" d="${lines}"/><g class="${className}"><path d="${lines}"/><path class="joints" d="${dots}"/></g>`;
  };
  const groundTruth = joints.map((joint) => joint.label);
  const prediction = joints.map((joint) => joint.found);
  return html`${renderSkeleton(groundTruth, "ground-truth")}${renderSkeleton(prediction, "predicted")}`;
}

function renderGridImage({ jpeg, width, height, caption, share, pose }: GridImage): Markup {
  return html`<li style="--aspect:${width / height}"><div>
<img alt="${caption}" width="${width}" height="${height}" src="data:image/jpeg;base64,${jpeg}">
${pose && html`<svg viewBox="-0.5 -0.5 ${width} ${height}" aria-hidden="true">${renderPoseOverlay(pose)}</svg>`}</div>
${share !== undefined && html`<div class="bar" style="--fraction:${share}"></div>`}${caption}</li>`;
}

function renderImageGrid({ rows }: ImageGrid): Markup[] {
  return rows.map((row) => {
    const heading = row.name && html`<h4>${row.name}</h4>`;
    return html`${heading}<ul class="image-grid">${row.pictures.map(renderGridImage)}</ul>`;
  });
}

function renderFigureContent(figure: ReportFigure): Content {
  if (figure.kind === "album") return renderImageGrid(figure);
  return figure.kind === "matrix" ? renderConfusionMatrix(figure) : renderChart(figure);
}

/** Renders a chart, confusion matrix or image grid as a card. */
export function renderFigure(figure: ReportFigure): Markup {
  return renderCard(figure.title, renderFigureContent(figure), figure.caption, "series" in figure ? "narrow" : "wide");
}
