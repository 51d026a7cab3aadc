import { bridge } from "./bridge.js";

/** The handles created in each open scope, innermost last. */
const openScopes: Set<number>[] = [];

/** A handle to native memory, owned by the scope that created it. Outside any scope it lives until `free`. */
export class ScopedHandle {
  constructor(readonly handle: number) {
    openScopes.at(-1)?.add(handle);
  }
}

/** Collects the handles in `value`, through arrays and plain objects. This is a hot path: it runs for every layer. */
function collectHandles(value: unknown, handles: number[] = []): number[] {
  if (value instanceof ScopedHandle) handles.push(value.handle);
  else if (Array.isArray(value)) for (const item of value) collectHandles(item, handles);
  else if (value && Object.getPrototypeOf(value) === Object.prototype) collectHandles(Object.values(value), handles);
  return handles;
}

/** Runs `callback`, then frees every tensor it created except those it returns, which move to the enclosing scope. */
export function scope<Result>(callback: () => Result): Result {
  const outerScope = openScopes.at(-1);
  const innerScope = new Set<number>();
  openScopes.push(innerScope);
  try {
    const result = callback();
    if (result instanceof Promise) throw new Error("A scope cannot span an await: its callback must be synchronous.");
    for (const handle of collectHandles(result)) if (innerScope.delete(handle)) outerScope?.add(handle);
    return result;
  } finally {
    openScopes.pop();
    for (const handle of innerScope) bridge.freeTensor(handle);
  }
}

/** Removes the tensors in `value` from every scope, so that they live until `free`. */
export function keep<Value>(value: Value): Value {
  for (const handle of collectHandles(value)) for (const openScope of openScopes) openScope.delete(handle);
  return value;
}

/** Frees the tensors in `value` immediately. */
export function free(value: unknown): void {
  for (const handle of collectHandles(value)) bridge.freeTensor(handle);
}

export function liveTensorCount(): number {
  return bridge.countTensors();
}
