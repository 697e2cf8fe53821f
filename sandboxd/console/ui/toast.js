// Short messages about what an action did.

import { h } from "./dom.js";
import { icon } from "./icons.js";

const SHOWN_MS = 5000;
const MAX_TOASTS = 4;

const toasts = /** @type {HTMLElement} */ (document.getElementById("toasts"));

/**
 * An error stays until it is dismissed.
 * @param {string} message
 * @param {"success" | "error"} [tone]
 */
export function toast(message, tone = "success") {
  const isError = tone === "error";
  const dismiss = h("button", { class: "button quiet icon-only", "aria-label": "Dismiss" }, icon("close"));
  const element = h(
    "div",
    { class: `toast ${tone}`, role: isError ? "alert" : "status" },
    icon(isError ? "alert" : "check"),
    h("span", {}, message),
    dismiss,
  );
  dismiss.addEventListener("click", () => element.remove());
  toasts.append(element);
  if (toasts.childElementCount > MAX_TOASTS) toasts.firstElementChild?.remove();
  if (!isError) setTimeout(() => element.remove(), SHOWN_MS);
}

export function clearToasts() {
  toasts.replaceChildren();
}
