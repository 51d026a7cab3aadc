/** Whether `names` differ only in their digits, as generated names such as "0" or "new-point-0" do. */
export function arePlaceholderNames(names: readonly string[]): boolean {
  return new Set(names.map((name) => name.replace(/[^\p{L}]/gu, ""))).size === 1;
}
