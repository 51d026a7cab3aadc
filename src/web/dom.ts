export function getElement<T extends Element = HTMLElement>(selector: string, parent: ParentNode = document): T {
  return parent.querySelector(selector) as T;
}

export function cloneTemplate(selector: string): HTMLElement {
  return getElement<HTMLTemplateElement>(selector).content.children[0].cloneNode(true) as HTMLElement;
}

/** Calls `listener` for each file selection. The input is reset, so selecting the same files again also fires. */
export function onFilesSelected(input: HTMLInputElement, listener: (files: File[]) => unknown): void {
  input.onchange = () => {
    const files = [...(input.files ?? [])];
    input.value = "";
    if (files.length > 0) listener(files);
  };
}

function readFileEntry(entry: FileSystemFileEntry): Promise<File> {
  return new Promise((resolve, reject) => entry.file(resolve, reject));
}

async function listDirectoryFiles(directory: FileSystemDirectoryEntry): Promise<File[]> {
  const reader = directory.createReader();
  const files: File[] = [];
  for (;;) {
    const entries = await new Promise<FileSystemEntry[]>((resolve, reject) => reader.readEntries(resolve, reject));
    if (entries.length === 0) return files;
    const fileEntries = entries.filter((entry): entry is FileSystemFileEntry => entry.isFile);
    files.push(...(await Promise.all(fileEntries.map(readFileEntry))));
  }
}

/** Lists the dropped files, and the files directly in the dropped directories. */
export async function listDroppedFiles({ items, files }: DataTransfer): Promise<File[]> {
  const entries = [...items].flatMap((item) => item.webkitGetAsEntry() ?? []);
  const directories = entries.filter((entry): entry is FileSystemDirectoryEntry => entry.isDirectory);
  const looseFiles = [...files].filter((file) => !directories.some(({ name }) => name === file.name));
  return [...looseFiles, ...(await Promise.all(directories.map(listDirectoryFiles))).flat()];
}
