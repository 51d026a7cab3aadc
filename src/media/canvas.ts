// Compositing and SVG rendering with sharp (libvips).

import { createRequire } from "node:module";
import type sharp from "sharp";
import type { Channels, Raw, Sharp, SharpOptions } from "sharp";
import type { Size } from "../core/geometry.js";
import type { Pixels } from "../core/image.js";
import { formatSvgElement } from "../core/markup.js";
import { toBuffer } from "../formats/binary.js";

/** An image, and the position of its top-left corner in pixels. */
interface ImageLayer {
  readonly pixels: Pixels;
  readonly left: number;
  readonly top: number;
}

let sharpModule: typeof sharp | undefined;

/** Loads sharp on first use, because libvips is slow to load and many commands read no images. */
export function createSharp(source: string | Uint8Array | Uint8ClampedArray, options?: SharpOptions): Sharp {
  if (!sharpModule) {
    sharpModule = createRequire(import.meta.url)("sharp") as typeof sharp;
    // Callers do their own caching. libvips's cache would duplicate it, and return stale pixels for modified files.
    sharpModule.cache(false);
    // An SVG file with a raster image's extension could embed other files.
    sharpModule.block({ operation: ["VipsForeignLoadSvgFile"] });
  }
  return sharpModule(source, options ?? {});
}

function getRawLayout({ width, height, channels }: Pixels): Raw {
  return { width, height, channels: channels as Channels };
}

export function fromPixels(pixels: Pixels): Sharp {
  return createSharp(pixels.data, { raw: getRawLayout(pixels) });
}

export async function toPixels(image: Sharp): Promise<Pixels> {
  const { data, info } = await image.raw({ depth: "uchar" }).toBuffer({ resolveWithObject: true });
  return { width: info.width, height: info.height, channels: info.channels, data };
}

/** Composites `layers` over `base` in order, and returns an RGB image. */
export function compositeImages(base: Pixels, layers: readonly ImageLayer[]): Promise<Pixels> {
  const overlays = layers.map(({ pixels, left, top }) => ({
    input: toBuffer(pixels.data),
    raw: getRawLayout(pixels),
    left,
    top,
  }));
  return toPixels(fromPixels(base).composite(overlays).removeAlpha());
}

/** Returns a rectangle that covers the entire viewport of `renderSvg`. */
export function createSvgBackground(fill: string): string {
  return formatSvgElement("rect", { x: -0.5, y: -0.5, width: "100%", height: "100%", fill });
}

/** The view box is offset by half a pixel, so that pixel centers have integer coordinates. */
function encodeSvg({ width, height }: Size, elements: readonly string[]): Buffer {
  const attributes = { xmlns: "http://www.w3.org/2000/svg", width, height, viewBox: `-0.5 -0.5 ${width} ${height}` };
  return Buffer.from(formatSvgElement("svg", attributes, elements.join("")));
}

/** Rasterizes SVG `elements` to an RGBA image. */
export function renderSvg(size: Size, elements: readonly string[]): Promise<Pixels> {
  return toPixels(createSharp(encodeSvg(size, elements)));
}

/** Draws SVG `elements` over a copy of `image`, and returns an RGB image. */
export function drawSvgOverlay(image: Pixels, elements: readonly string[]): Promise<Pixels> {
  const overlay = { input: encodeSvg(image, elements), left: 0, top: 0 };
  return toPixels(fromPixels(image).composite([overlay]).removeAlpha());
}
