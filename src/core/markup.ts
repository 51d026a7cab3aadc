/** Escapes `text` for use in XML or HTML. Characters that XML forbids are replaced with spaces. */
export function escapeXml(text: string): string {
  return text.replace(/[\p{Cc}\p{Cs}\uFFFE\uFFFF]/gu, " ").replace(/[<>&"']/g, (char) => `&#${char.charCodeAt(0)};`);
}

/** Serializes one SVG element. `content` is markup, so the caller must apply `escapeXml` to text. */
export function formatSvgElement(
  name: string,
  attributes: Readonly<Record<string, string | number>>,
  content = "",
): string {
  const pairs = Object.entries(attributes).map(([key, value]) => `${key}="${value}"`);
  return `<${name} ${pairs.join(" ")}>${content}</${name}>`;
}
