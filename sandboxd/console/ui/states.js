// What a screen shows in place of its content: that it loads, is empty, or has failed.

import { h } from "./dom.js";
import { icon } from "./icons.js";

/** @import { Child } from "./dom.js" */
/** @import { IconName } from "./icons.js" */

export function loading() {
  return h("p", { class: "loading" }, "Loading…");
}

/**
 * Says what to do next.
 * @param {{ icon: IconName, title: string, text: Child, command?: string, action?: Child }} options
 */
export function emptyState({ icon: iconName, title, text, command, action }) {
  return h(
    "div",
    { class: "empty" },
    h("span", { class: "empty-icon" }, icon(iconName)),
    h("h2", {}, title),
    h("p", {}, text),
    command && h("code", { class: "command" }, command),
    action,
  );
}

/**
 * @param {"error" | "info"} tone
 * @param {Child} message
 */
export function notice(tone, message) {
  const role = tone === "error" ? "alert" : "note";
  return h("div", { class: `notice ${tone}`, role }, icon("alert"), h("div", {}, message));
}

/** A place for the error of something that is tried again and again. A screen reader hears each message once. */
export function problemSlot() {
  const element = h("div", { class: "slot" });
  let shown = "";
  /** @param {string} message Empty once all is well. */
  function show(message) {
    if (message === shown) return;
    shown = message;
    element.replaceChildren(...(message ? [notice("error", message)] : []));
  }
  return { element, show };
}
