// A reader for Python's pickle protocols 2 to 5 that never executes code from the file.

import { constants } from "node:buffer";
import * as z from "zod";
import {
  ByteReader,
  createCorruptFileError,
  FormatError,
  MemoryBudget,
  parseWithSchema,
  readBinary,
  WRONG_FILE_HINT,
} from "./binary.js";
import {
  createDict,
  isDict,
  NUMPY_REBUILDERS,
  Placeholder,
  PYTHON_REBUILDERS,
  type Rebuilders,
  rebuildFromState,
  setItem,
} from "./pickle-values.js";

/** The hooks of a format that is built on pickle, such as PyTorch's. */
interface UnpickleOptions {
  rebuilders?: Rebuilders;
  /** Returns an object that is stored outside the pickle. */
  loadPersistent?: (id: unknown) => unknown;
}

const STOP_OPCODE = ".";
const MAX_INTEGER_BYTES = 256;
const qualifiedNameSchema = z.array(z.string().max(256));

/**
 * Lists, tuples and sets become arrays, dictionaries become records, bytes become a `Buffer`, NumPy arrays become an
 * `NdArray`, and NumPy scalars become numbers. Any other object becomes a `Placeholder`.
 */
export function readPickle(path: string): Promise<unknown> {
  return readBinary(path, "a pickle", (bytes) => {
    if (isPickle(bytes)) return unpickle(new ByteReader(bytes), new MemoryBudget(bytes));
    throw new FormatError(`it is in another format. ${WRONG_FILE_HINT}, saved with protocol 2 to 5`);
  });
}

export function isPickle([opcode, protocol]: Buffer): boolean {
  return opcode === 0x80 && protocol >= 2 && protocol <= 5;
}

/** Reads one pickle, and leaves `reader` at the byte that follows it. */
export function unpickle(reader: ByteReader, budget: MemoryBudget, options: UnpickleOptions = {}): unknown {
  const vm = new PickleVm(budget, options);
  for (;;) {
    budget.reserveValues(1);
    const byte = reader.readUint(1);
    const opcode = String.fromCharCode(byte);
    if (opcode === STOP_OPCODE) return vm.peek();
    const handler = OPCODES[opcode];
    if (!handler) throw createCorruptFileError(`its pickle has the unknown opcode 0x${byte.toString(16)}`);
    handler(vm, reader);
  }
}

/** The stack and memo that opcodes operate on. It calls only the allowlisted rebuilders, and never recurses. */
class PickleVm {
  readonly #stack: unknown[] = [];
  /** The stack's length at each open MARK. */
  readonly #marks: number[] = [];
  readonly #memo = new Map<number, unknown>();
  /** The memo stores a NumPy array's placeholder before BUILD completes the array. */
  readonly #arraysByPlaceholder = new Map<unknown, unknown>();
  readonly #rebuilders: Rebuilders;

  constructor(
    private readonly budget: MemoryBudget,
    private readonly options: UnpickleOptions,
  ) {
    this.#rebuilders = { ...PYTHON_REBUILDERS, ...NUMPY_REBUILDERS, ...options.rebuilders };
  }

  push(value: unknown): void {
    this.#stack.push(value);
  }

  pop(count: number): unknown[] {
    const start = this.#stack.length - count;
    if (start < (this.#marks.at(-1) ?? 0)) throw createCorruptFileError("its pickle has a stack underflow");
    return this.#stack.splice(start);
  }

  peek(): unknown {
    const [top] = this.pop(1);
    this.push(top);
    return top;
  }

  pushMark(): void {
    this.#marks.push(this.#stack.length);
  }

  popToMark(): unknown[] {
    const mark = this.#marks.pop();
    if (mark === undefined) throw createCorruptFileError("its pickle is missing a MARK opcode");
    return this.#stack.splice(mark);
  }

  storeMemo(index = this.#memo.size): void {
    this.#memo.set(index, this.peek());
  }

  loadMemo(index: number): void {
    if (!this.#memo.has(index)) throw createCorruptFileError(`its pickle refers to the undefined memo index ${index}`);
    const value = this.#memo.get(index);
    this.push(this.#arraysByPlaceholder.get(value) ?? value);
  }

  appendItems(items: unknown[]): void {
    const list = this.peek();
    if (list instanceof Placeholder) return;
    if (!Array.isArray(list)) throw createCorruptFileError("its pickle appends to a value that is not a list");
    for (const item of items) list.push(item);
  }

  setItems(keysAndValues: unknown[]): void {
    const dict = this.peek();
    if (dict instanceof Placeholder) return;
    if (!isDict(dict)) throw createCorruptFileError("its pickle sets an item of a value that is not a dictionary");
    for (let index = 0; index < keysAndValues.length; index += 2) {
      setItem(dict, keysAndValues[index], keysAndValues[index + 1]);
    }
  }

  /** Pushes a placeholder for a class or function, which is never resolved. */
  pushGlobal([module, name]: unknown[]): void {
    this.push(new Placeholder(parseWithSchema(qualifiedNameSchema, [module, name], "the name of a class").join(".")));
  }

  applyCallable([callable, args]: unknown[]): void {
    if (!(callable instanceof Placeholder) || !Array.isArray(args)) {
      throw createCorruptFileError("its pickle has a malformed call");
    }
    const { name } = callable;
    const isAllowed = Object.hasOwn(this.#rebuilders, name);
    this.push(isAllowed ? this.#rebuilders[name](args, this.budget) : new Placeholder(name, args));
  }

  /** Only a placeholder keeps its state. Any other value's state is attributes, such as a state dict's `_metadata`. */
  setState(): void {
    const [target, state] = this.pop(2);
    if (target instanceof Placeholder) {
      target.state = state;
      const array = rebuildFromState(target, this.budget);
      if (array) this.#arraysByPlaceholder.set(target, array);
    }
    this.push(this.#arraysByPlaceholder.get(target) ?? target);
  }

  loadPersistent(): void {
    const [id] = this.pop(1);
    this.push(this.options.loadPersistent?.(id) ?? new Placeholder("persistent_id", [id]));
  }
}

/** The handlers of the opcodes that Python writes in protocols 2 to 5. The comments are their `pickletools` names. */
export const OPCODES: Partial<Record<string, (vm: PickleVm, reader: ByteReader) => unknown>> = {
  /* PROTO */ "\x80": (_, reader) => reader.readBytes(1),
  /* FRAME */ "\x95": (_, reader) => reader.readBytes(8),
  /* MARK */ "(": (vm) => vm.pushMark(),
  /* POP */ "0": (vm) => vm.pop(1),
  /* POP_MARK */ "1": (vm) => vm.popToMark(),

  /* BINPUT */ q: (vm, reader) => vm.storeMemo(reader.readUint(1)),
  /* LONG_BINPUT */ r: (vm, reader) => vm.storeMemo(reader.readUint(4)),
  /* MEMOIZE */ "\x94": (vm) => vm.storeMemo(),
  /* BINGET */ h: (vm, reader) => vm.loadMemo(reader.readUint(1)),
  /* LONG_BINGET */ j: (vm, reader) => vm.loadMemo(reader.readUint(4)),

  /* NONE */ N: (vm) => vm.push(null),
  /* NEWTRUE */ "\x88": (vm) => vm.push(true),
  /* NEWFALSE */ "\x89": (vm) => vm.push(false),
  /* BININT1 */ K: (vm, reader) => vm.push(reader.readUint(1)),
  /* BININT2 */ M: (vm, reader) => vm.push(reader.readUint(2)),
  /* BININT */ J: (vm, reader) => vm.push(reader.readBytes(4).readInt32LE()),
  /* LONG1 */ "\x8a": (vm, reader) => vm.push(decodeInteger(readPrefixed(reader, 1))),
  /* LONG4 */ "\x8b": (vm, reader) => vm.push(decodeInteger(readPrefixed(reader, 4))),
  /* INT, for Python 2's 64-bit integers */ I: (vm, reader) => vm.push(Number(decodeText(reader.readLine()))),
  /* BINFLOAT */ G: (vm, reader) => vm.push(reader.readBytes(8).readDoubleBE()),

  /* SHORT_BINUNICODE */ "\x8c": (vm, reader) => vm.push(decodeText(readPrefixed(reader, 1))),
  /* BINUNICODE */ X: (vm, reader) => vm.push(decodeText(readPrefixed(reader, 4))),
  /* SHORT_BINSTRING */ U: (vm, reader) => vm.push(decodeText(readPrefixed(reader, 1), "latin1")),
  /* BINSTRING */ T: (vm, reader) => vm.push(decodeText(readPrefixed(reader, 4), "latin1")),
  /* SHORT_BINBYTES */ C: (vm, reader) => vm.push(readPrefixed(reader, 1)),
  /* BINBYTES */ B: (vm, reader) => vm.push(readPrefixed(reader, 4)),
  /* BYTEARRAY8 */ "\x96": (vm, reader) => vm.push(reader.readBytes(reader.readUint64())),

  /* EMPTY_TUPLE */ ")": (vm) => vm.push([]),
  /* TUPLE1 */ "\x85": (vm) => vm.push(vm.pop(1)),
  /* TUPLE2 */ "\x86": (vm) => vm.push(vm.pop(2)),
  /* TUPLE3 */ "\x87": (vm) => vm.push(vm.pop(3)),
  /* TUPLE */ t: (vm) => vm.push(vm.popToMark()),
  /* EMPTY_LIST */ "]": (vm) => vm.push([]),
  /* APPEND */ a: (vm) => vm.appendItems(vm.pop(1)),
  /* APPENDS */ e: (vm) => vm.appendItems(vm.popToMark()),
  /* EMPTY_SET */ "\x8f": (vm) => vm.push([]),
  /* ADDITEMS */ "\x90": (vm) => vm.appendItems(vm.popToMark()),
  /* FROZENSET */ "\x91": (vm) => vm.push(vm.popToMark()),
  /* EMPTY_DICT */ "}": (vm) => vm.push(createDict()),
  /* SETITEM */ s: (vm) => vm.setItems(vm.pop(2)),
  /* SETITEMS */ u: (vm) => vm.setItems(vm.popToMark()),

  /* GLOBAL */ c: (vm, reader) => vm.pushGlobal([decodeText(reader.readLine()), decodeText(reader.readLine())]),
  /* STACK_GLOBAL */ "\x93": (vm) => vm.pushGlobal(vm.pop(2)),
  /* REDUCE */ R: (vm) => vm.applyCallable(vm.pop(2)),
  /* NEWOBJ */ "\x81": (vm) => vm.applyCallable(vm.pop(2)),
  /* NEWOBJ_EX */ "\x92": (vm) => vm.applyCallable(vm.pop(3)),
  /* BUILD */ b: (vm) => vm.setState(),
  /* BINPERSID */ Q: (vm) => vm.loadPersistent(),
};

/** Reads a length of `prefixBytes` bytes, then returns that many bytes. */
function readPrefixed(reader: ByteReader, prefixBytes: 1 | 4): Buffer {
  return reader.readBytes(reader.readUint(prefixBytes));
}

function decodeText(bytes: Buffer, encoding: BufferEncoding = "utf8"): string {
  if (bytes.length > constants.MAX_STRING_LENGTH) throw new FormatError("it contains a string of over 512 MiB");
  return bytes.toString(encoding);
}

/** Decodes little-endian two's complement. The result is a `bigint` only if it is not a safe integer. */
function decodeInteger(bytes: Buffer): number | bigint {
  if (bytes.length > MAX_INTEGER_BYTES) {
    throw new FormatError(`it contains an integer of over ${MAX_INTEGER_BYTES} bytes`);
  }
  const value = BigInt.asIntN(8 * bytes.length, BigInt(`0x0${Buffer.from(bytes).reverse().toString("hex")}`));
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}
