// Renders a synthetic body as SVG, with random colors and a random background.

import { computeDistance, type Size } from "../../core/geometry.js";
import { formatSvgElement } from "../../core/markup.js";
import { range } from "../../core/math.js";
import type { Random } from "../../core/random.js";
import { createSvgBackground } from "../../media/canvas.js";
import type { Capsule, Material, ProjectedBody, Sphere } from "./body-model.js";

const OUTLINE_COLOR = "#23202b";
const BACKGROUND_CIRCLE_COUNT = 10;

function formatHsl(hue: number, saturation: number, lightness: number): string {
  return `hsl(${hue}, ${saturation}%, ${lightness}%)`;
}

/** The left and right limbs have the same colors, so a horizontal flip preserves the image distribution. */
function sampleMaterialColors(random: Random): Record<Material, string> {
  const hue = random.uniform(0, 360);
  const lightness = random.uniform(42, 56);
  return {
    skin: formatHsl(random.uniform(20, 30), random.uniform(45, 62), random.uniform(34, 74)),
    hair: formatHsl(random.uniform(10, 40), random.uniform(20, 60), random.uniform(8, 26)),
    eye: OUTLINE_COLOR,
    shirt: formatHsl(hue, 62, lightness),
    sleeve: formatHsl(hue, 62, lightness - 8),
    trousers: formatHsl(random.uniform(0, 360), random.uniform(15, 50), random.uniform(22, 38)),
    shoe: formatHsl(random.uniform(0, 360), 85, random.uniform(50, 95)),
  };
}

/** Returns the SVG elements of a wall, a floor and circles, in light colors that contrast with the body. */
function sampleBackground({ width, height }: Size, random: Random): string[] {
  const sampleColor = (): string => formatHsl(random.uniform(0, 360), random.uniform(20, 55), random.uniform(78, 92));
  const floor = { x: -1, y: random.uniform(0.55, 0.75) * height, width: width + 1, height, fill: sampleColor() };
  const circles = range(BACKGROUND_CIRCLE_COUNT).map(() =>
    formatSvgElement("circle", {
      cx: random.uniform(0, width),
      cy: random.uniform(0, height),
      r: random.uniform(0.04, 0.22) * width,
      fill: sampleColor(),
      "fill-opacity": 0.5,
    }),
  );
  return [createSvgBackground(sampleColor()), formatSvgElement("rect", floor), ...circles];
}

/** Returns SVG path data: an arc around each of the two spheres, joined by their common tangents. */
function formatCapsulePath({ from, to }: Capsule): string {
  const [large, small] = from.radius > to.radius ? [from, to] : [to, from];
  const axisAngle = Math.atan2(small.y - large.y, small.x - large.x);
  const radiusDifference = large.radius - small.radius;
  const length = computeDistance(large, small);
  // Viewed along the capsule's axis, the large sphere occludes the small one.
  const isSmallVisible = length > radiusDifference;
  const tip = isSmallVisible ? small : large;
  const tangentAngle = isSmallVisible ? Math.acos(radiusDifference / length) : Math.PI / 2;
  const formatPoint = ({ x, y, radius }: Sphere, angle: number): string =>
    `${x + radius * Math.cos(axisAngle + angle)} ${y + radius * Math.sin(axisAngle + angle)}`;
  const formatArc = (sphere: Sphere, largeArcFlag: 0 | 1, endAngle: number): string =>
    `A ${sphere.radius} ${sphere.radius} 0 ${largeArcFlag} 1 ${formatPoint(sphere, endAngle)}`;
  return [
    `M ${formatPoint(large, tangentAngle)}`,
    formatArc(large, 1, -tangentAngle),
    `L ${formatPoint(tip, -tangentAngle)}`,
    formatArc(tip, 0, tangentAngle),
    "Z",
  ].join(" ");
}

/** Samples the colors and the background once. The returned function renders a body, in pixel coordinates, as SVG. */
export function createSceneRenderer(size: Size, random: Random): (body: ProjectedBody) => string[] {
  const colors = sampleMaterialColors(random);
  const background = sampleBackground(size, random);
  return ({ capsules }) => {
    const paths = capsules.map(formatCapsulePath);
    const outline = { d: paths.join(" "), stroke: OUTLINE_COLOR, "stroke-width": size.height / 80 };
    const bodyParts = capsules.map(({ material }, index) =>
      formatSvgElement("path", { d: paths[index], fill: colors[material] }),
    );
    return [...background, formatSvgElement("path", outline), ...bodyParts];
  };
}
