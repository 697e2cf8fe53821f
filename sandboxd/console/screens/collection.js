// The frame that the screens of plain lists share: a heading, a table that stays current, and what to do when empty.

import { button } from "../ui/controls.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { live } from "../ui/live.js";
import { pageHeader } from "../ui/page.js";
import { emptyState } from "../ui/states.js";
import { table } from "../ui/table.js";
import { toast } from "../ui/toast.js";

/** @import { View } from "../router.js" */
/** @import { Child } from "../ui/dom.js" */
/** @typedef {() => Promise<void>} Refresh */

const REFRESH_SECONDS = 5;

/**
 * @template Item
 * @param {View} view
 * @param {object} options
 * @param {string} options.title
 * @param {string} options.text
 * @param {Child} [options.badge]
 * @param {{ label: string, run: (refresh: Refresh) => void }} [options.add]
 * @param {() => Promise<Item[]>} options.load
 * @param {(refresh: Refresh) => Record<string, (item: Item) => Child>} options.columns
 * @param {Parameters<typeof emptyState>[0]} options.empty
 */
export function showCollection({ root, signal }, { title, text, badge, add, load, columns, empty }) {
  /**
   * @param {Item[]} items
   * @returns {Child}
   */
  function render(items) {
    if (items.length === 0) return emptyState(empty);
    return h("div", { class: "card" }, table(title, items, columns(list.refresh)));
  }
  const list = live({ signal, load, render, seconds: REFRESH_SECONDS });
  const actions = add && button({ label: add.label, icon: "plus", style: "primary", run: () => add.run(list.refresh) });
  root.append(pageHeader({ title, text, badge, actions }), list.element);
}

/**
 * A row's button that asks before it removes something.
 * @param {object} options
 * @param {string} [options.verb]
 * @param {string} options.name
 * @param {string} options.text What is lost.
 * @param {() => Promise<unknown>} options.remove
 * @param {() => unknown} options.refresh
 */
export function removeButton({ verb = "Remove", name, text, remove, refresh }) {
  async function run() {
    await remove();
    toast(`${verb}d ${name}`);
    await refresh();
  }
  const ask = () => openDialog({ title: `${verb} ${name}?`, text, submit: verb, risk: "danger", run });
  return button({ label: verb, subject: name, icon: "trash", style: "quiet small icon-only", run: ask });
}
