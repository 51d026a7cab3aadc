import type { Pixels } from "../core/image.js";
import { escapeXml, formatSvgElement } from "../core/markup.js";
import { sum } from "../core/math.js";
import { compositeImages, createSvgBackground, fromPixels, renderSvg, toPixels } from "../media/canvas.js";

export interface ContactSheetRow {
  readonly label: string;
  readonly images: readonly Pixels[];
}

// Sizes are in pixels.
const CELL_GAP = 8;
const FONT_SIZE = 15;
const LABEL_HEIGHT = 24;
/** The minimum width of a contact sheet, so that a label fits above a row of few or small images. */
const MIN_SHEET_WIDTH = 320;

function formatRowLabel(label: string, top: number): string {
  const font = { "font-family": "sans-serif", "font-size": FONT_SIZE, fill: "#222222" };
  return formatSvgElement("text", { x: CELL_GAP, y: top + FONT_SIZE, ...font }, escapeXml(label));
}

/** Renders a grid with a label above each row. Images are not resized, and are centered in cells that fit the largest. */
export async function renderContactSheet(rows: readonly ContactSheetRow[]): Promise<Pixels> {
  const allImages = rows.flatMap(({ images }) => images);
  const cellWidth = Math.max(0, ...allImages.map(({ width }) => width));
  const cellHeight = Math.max(0, ...allImages.map(({ height }) => height));
  const columnCount = Math.max(0, ...rows.map(({ images }) => images.length));
  const getColumnLeft = (column: number): number => CELL_GAP + column * (cellWidth + CELL_GAP);
  const getRowTop = (row: number): number => CELL_GAP + row * (LABEL_HEIGHT + cellHeight + CELL_GAP);

  const size = { width: Math.max(getColumnLeft(columnCount), MIN_SHEET_WIDTH), height: getRowTop(rows.length) };
  const labels = rows.map(({ label }, row) => formatRowLabel(label, getRowTop(row)));
  const layers = rows.flatMap(({ images }, row) =>
    images.map((pixels, column) => ({
      pixels,
      left: getColumnLeft(column) + Math.floor((cellWidth - pixels.width) / 2),
      top: getRowTop(row) + LABEL_HEIGHT + Math.floor((cellHeight - pixels.height) / 2),
    })),
  );
  return compositeImages(await renderSvg(size, [createSvgBackground("#ffffff"), ...labels]), layers);
}

/** Stacks `sheets` from top to bottom, aligned on the left. */
export async function stackVertically(sheets: readonly Pixels[]): Promise<Pixels> {
  const getTop = (index: number): number => sum(sheets.slice(0, index).map(({ height }) => height));
  const size = { width: Math.max(...sheets.map(({ width }) => width)), height: getTop(sheets.length) };
  const layers = sheets.map((pixels, index) => ({ pixels, left: 0, top: getTop(index) }));
  return compositeImages(await renderSvg(size, [createSvgBackground("#ffffff")]), layers);
}

/** The RGB color of each prediction status. They are distinguishable with any type of color blindness. */
const STATUS_COLORS = { neutral: [255, 255, 255], correct: [86, 180, 233], incorrect: [230, 159, 0] };

type PredictionStatus = keyof typeof STATUS_COLORS;

/** Multiplies a white-on-black RGB silhouette by the color of `status`. */
export function tintSilhouette(silhouette: Pixels, status: PredictionStatus): Pixels {
  const color = STATUS_COLORS[status];
  return { ...silhouette, data: silhouette.data.map((value, index) => (value * color[index % 3]) / 255) };
}

const CAPTIONED_IMAGE_SIZE = { width: 112, height: 134 };

/** Resizes `image` to a square, and renders one line of `text` below it on the color of `status`. */
export async function renderCaptionedImage(image: Pixels, text: string, status: PredictionStatus): Promise<Pixels> {
  const { width, height } = CAPTIONED_IMAGE_SIZE;
  const position = { x: width / 2, y: height - 7, "text-anchor": "middle" };
  const font = { "font-family": "sans-serif", "font-size": 13 };
  const caption = formatSvgElement("text", { ...position, ...font }, escapeXml(text));
  const pixels = await toPixels(fromPixels(image).resize(width, width));
  const background = createSvgBackground(`rgb(${STATUS_COLORS[status]})`);
  return compositeImages(await renderSvg(CAPTIONED_IMAGE_SIZE, [background, caption]), [{ pixels, left: 0, top: 0 }]);
}
