export function mapValues<From, To>(
  record: Readonly<Record<string, From>>,
  transform: (value: From, key: string) => To,
): Record<string, To> {
  return Object.fromEntries(Object.entries(record).map(([key, value]) => [key, transform(value, key)]));
}

export function addKeyPrefix<T>(prefix: string, record: Readonly<Record<string, T>>): Record<string, T> {
  return Object.fromEntries(Object.entries(record).map(([key, value]) => [prefix + key, value]));
}

/** Returns the entries whose keys start with `prefix`, with the prefix removed. */
export function extractByKeyPrefix<T>(prefix: string, record: Readonly<Record<string, T>>): Record<string, T> {
  const entries = Object.entries(record).filter(([key]) => key.startsWith(prefix));
  return Object.fromEntries(entries.map(([key, value]) => [key.slice(prefix.length), value]));
}

export function chunk<T>(items: readonly T[], size: number): T[][] {
  return Array.from({ length: Math.ceil(items.length / size) }, (_, i) => items.slice(i * size, (i + 1) * size));
}

/** It is created on first use, because loading the collation data would delay the start of every process. */
let naturalCollator: Intl.Collator | undefined;

/** Compares strings in natural sort order: "2.png" precedes "10.png". */
export function compareNatural(a: string, b: string): number {
  naturalCollator ??= new Intl.Collator("en", { numeric: true });
  return naturalCollator.compare(a, b);
}
