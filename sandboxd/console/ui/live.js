// A part of a screen that loads its data, and keeps it current.

import { messageOf } from "../api/http.js";
import { repeat } from "../api/polling.js";
import { fill, h } from "./dom.js";
import { loading, problemSlot } from "./states.js";

/** @import { Child } from "./dom.js" */

/**
 * Draws again only when the data has changed. After a failure, the last data stays below the error.
 * @template Data
 * @param {object} options
 * @param {AbortSignal} options.signal
 * @param {() => Promise<Data>} options.load
 * @param {(data: Data) => Child} options.render
 * @param {number} [options.seconds] Between loads. Without it, only `refresh` loads again.
 */
export function live({ signal, load, render, seconds }) {
  const problem = problemSlot();
  const content = h("div", { class: "stack slot" }, loading());
  let shown = "";
  let latest = 0;

  async function refresh() {
    const turn = ++latest;
    try {
      const data = await load();
      if (turn !== latest) return;
      const json = JSON.stringify(data);
      if (json !== shown) fill(content, render(data));
      shown = json;
      problem.show("");
    } catch (error) {
      if (turn !== latest || signal.aborted) return;
      if (!shown) fill(content);
      problem.show(messageOf(error));
    }
  }

  if (seconds) void repeat(seconds * 1000, signal, refresh);
  else void refresh();
  return { element: h("div", { class: "stack" }, problem.element, content), refresh };
}
