import type { Gallery } from "../runtime/browser/index.js";
import { cloneTemplate, getElement, onFilesSelected } from "./dom.js";

const FILE_NAME = "people.gallery";

/**
 * Lists a gallery's people, and opens, saves and removes them. The gallery is also kept in session storage, so that it
 * survives a reload, but biometric data does not stay in the browser after the tab is closed.
 */
export class GalleryView {
  #hasUnsavedChanges = false;

  /** `onChange` is called after the gallery has changed. */
  constructor(
    private readonly element: HTMLElement,
    private readonly gallery: Gallery,
    private readonly storageKey: string,
    private readonly onChange: () => void,
  ) {
    onFilesSelected(getElement("[name=gallery]", element), ([file]) => this.#openFile(file));
    getElement(".save", element).onclick = () => this.#saveFile();
    addEventListener("beforeunload", (event) => this.#hasUnsavedChanges && event.preventDefault());
  }

  async restore(): Promise<void> {
    const stored = sessionStorage.getItem(this.storageKey);
    if (stored) {
      const { text, hasUnsavedChanges } = JSON.parse(stored);
      const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
      await this.gallery.merge(bytes);
      this.#hasUnsavedChanges = hasUnsavedChanges;
    }
    this.#render();
  }

  /** Records a change that the user made to the gallery. */
  commit(message: string): void {
    this.#hasUnsavedChanges = this.gallery.people.length > 0;
    this.#showMessage(message);
    this.#update();
  }

  #update(): void {
    this.#store();
    this.#render();
    this.onChange();
  }

  #store(): void {
    const text = btoa(Array.from(this.gallery.toBytes(), (byte) => String.fromCharCode(byte)).join(""));
    // If the new contents exceed the quota, the previous ones must not bring back a removed person.
    sessionStorage.removeItem(this.storageKey);
    try {
      sessionStorage.setItem(this.storageKey, JSON.stringify({ text, hasUnsavedChanges: this.#hasUnsavedChanges }));
    } catch {
      this.#showMessage("This gallery is too large to survive a reload. Use Save gallery to keep your changes.", true);
    }
  }

  async #openFile(file: File): Promise<void> {
    const hadPeople = this.gallery.people.length > 0;
    try {
      await this.gallery.merge(file);
    } catch (error) {
      return this.#showMessage((error as Error).message, true);
    }
    this.#showMessage(`${file.name} is open${hadPeople ? ", and merged with the people who were already here" : ""}.`);
    this.#update();
  }

  #saveFile(): void {
    const href = URL.createObjectURL(new Blob([this.gallery.toBytes()]));
    Object.assign(document.createElement("a"), { href, download: FILE_NAME }).click();
    URL.revokeObjectURL(href);
    this.#hasUnsavedChanges = false;
    this.#showMessage(`Downloaded ${FILE_NAME}.`);
    this.#store();
  }

  #showMessage(text: string, isError = false): void {
    const message = getElement(".message", this.element);
    message.textContent = text;
    message.classList.toggle("error", isError);
  }

  #render(): void {
    const items = this.gallery.people.map(({ person, walks }) => {
      const item = cloneTemplate("#person");
      getElement(".person", item).textContent = person;
      getElement(".value", item).textContent = walks === 1 ? "1 sequence" : `${walks} sequences`;
      const removeButton = getElement("button", item);
      removeButton.ariaLabel = `Remove ${person}`;
      removeButton.onclick = () => {
        this.gallery.remove(person);
        this.commit(`Removed ${person}. Saved files are unchanged.`);
      };
      return item;
    });
    getElement(".people", this.element).replaceChildren(...items);
    getElement<HTMLButtonElement>(".save", this.element).disabled = items.length === 0;
  }
}
