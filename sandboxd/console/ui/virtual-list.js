// A table that has elements only for the rows in view, so that its length costs nothing.

import { fill, h } from "./dom.js";

/** @import { Child } from "./dom.js" */

const ROW_HEIGHT = 56;
const SPARE_ROWS = 6;

/** @template Item */
export class VirtualList {
  /** @type {Item[]} */
  #items = [];
  /** The rows that exist. An item that has changed is a new object, and so gets a new row. @type {Map<Item, HTMLElement>} */
  #rows = new Map();
  #columns;
  #body = h("div", { class: "virtual-body", role: "rowgroup" });
  #viewport = h("div", { class: "virtual-viewport", tabindex: -1 }, this.#body);

  /**
   * @param {string} label
   * @param {{ heading: Child, class: string, cell: (item: Item) => Child }[]} columns The first has the row's link.
   * @param {AbortSignal} signal
   */
  constructor(label, columns, signal) {
    this.#columns = columns;
    const headings = columns.map((column) => h("div", { role: "columnheader", class: column.class }, column.heading));
    const head = h("div", { class: "virtual-head", role: "row", "aria-rowindex": 1 }, headings);
    this.element = h("div", { class: "virtual", role: "table", "aria-label": label }, head, this.#viewport);

    this.#viewport.addEventListener("scroll", () => this.#draw());
    this.#viewport.addEventListener("keydown", (event) => this.#moveFocus(event));
    const observer = new ResizeObserver(() => this.#draw());
    observer.observe(this.#viewport);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  /** @param {Item[]} items */
  show(items) {
    this.#items = items;
    this.element.ariaRowCount = String(items.length + 1);
    this.#body.style.height = `${items.length * ROW_HEIGHT}px`;
    this.#draw();
  }

  scrollToTop() {
    this.#viewport.scrollTop = 0;
  }

  /** @param {number} wanted */
  focusRow(wanted) {
    const index = Math.max(0, Math.min(wanted, this.#items.length - 1));
    const top = index * ROW_HEIGHT;
    const lowest = top + ROW_HEIGHT - this.#viewport.clientHeight;
    this.#viewport.scrollTop = Math.min(top, Math.max(this.#viewport.scrollTop, lowest));
    this.#draw();
    this.#rows.get(this.#items[index])?.querySelector("a")?.focus();
  }

  /** @param {KeyboardEvent} event */
  #moveFocus(event) {
    const row = event.target instanceof Element ? event.target.closest("[role=row]") : null;
    const index = row ? Number(row.ariaRowIndex) - 2 : Math.ceil(this.#viewport.scrollTop / ROW_HEIGHT);
    const page = Math.floor(this.#viewport.clientHeight / ROW_HEIGHT);
    /** @type {Record<string, number | undefined>} */
    const targets = {
      ArrowDown: index + 1,
      ArrowUp: index - 1,
      PageDown: index + page,
      PageUp: index - page,
      Home: 0,
      End: this.#items.length - 1,
    };
    const target = targets[event.key];
    if (target === undefined) return;
    event.preventDefault();
    this.focusRow(target);
  }

  /** @param {Item} item */
  #newRow(item) {
    const cells = this.#columns.map((column) => h("div", { role: "cell", class: column.class }, column.cell(item)));
    const row = h("div", { class: "virtual-row", role: "row" }, cells);
    row.style.height = `${ROW_HEIGHT}px`;
    return row;
  }

  #draw() {
    const { scrollTop, clientHeight } = this.#viewport;
    const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const end = Math.min(this.#items.length, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + SPARE_ROWS);
    const rows = new Map();
    for (let index = first; index < end; index++) {
      const item = this.#items[index];
      const row = this.#rows.get(item) ?? this.#newRow(item);
      row.style.top = `${index * ROW_HEIGHT}px`;
      // Rows count from 1, and the first is the headings'.
      row.ariaRowIndex = String(index + 2);
      rows.set(item, row);
    }
    this.#rows = rows;
    fill(this.#body, [...rows.values()]);
  }
}
