// A table for lists of ordinary length. At a phone's width, each row becomes a block of labelled values.

import { h } from "./dom.js";
import { number } from "./format.js";

/** @import { Child } from "./dom.js" */

const MAX_ROWS = 2000;

/**
 * @template Item
 * @param {string} label
 * @param {Item[]} items
 * @param {Record<string, (item: Item) => Child>} columns By their headings. `Actions` holds a row's buttons.
 */
export function table(label, items, columns) {
  const headings = Object.keys(columns).map((heading) =>
    h("th", { scope: "col" }, h("span", { class: heading === "Actions" && "unseen" }, heading)),
  );
  /** @param {Item} item */
  function row(item) {
    const cells = Object.entries(columns).map(([heading, cell]) => {
      if (heading === "Actions") return h("td", { class: "row-actions" }, h("div", { class: "actions" }, cell(item)));
      return h("td", { "data-label": heading }, cell(item));
    });
    return h("tr", {}, cells);
  }
  const body = h("tbody", {}, items.slice(0, MAX_ROWS).map(row));
  return h(
    "div",
    { class: "table" },
    h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, headings)), body),
    items.length > MAX_ROWS &&
      h("p", { class: "footnote" }, `The first ${number(MAX_ROWS)} of ${number(items.length)}.`),
  );
}
