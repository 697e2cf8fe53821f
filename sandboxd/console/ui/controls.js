// Buttons, badges and other small parts.

import { messageOf } from "../api/http.js";
import { h } from "./dom.js";
import { capitalized } from "./format.js";
import { icon } from "./icons.js";
import { toast } from "./toast.js";

/** @import { Child } from "./dom.js" */
/** @import { IconName } from "./icons.js" */

/**
 * @typedef {object} Action
 * @property {string} label
 * @property {() => unknown} run While its promise is pending the button is busy. Its error is shown.
 * @property {IconName} [icon]
 * @property {string} [subject] What the action applies to, for a screen reader: a list has many "Remove" buttons.
 * @property {string} [style] Any of `primary`, `danger`, `quiet`, `small` and `icon-only`.
 */

/** @type {Record<string, string | undefined>} */
const STATUS_TONES = {
  running: "good",
  ready: "good",
  paused: "warn",
  waiting: "warn",
  draining: "warn",
  suspended: "info",
  building: "info",
  lost: "bad",
  error: "bad",
};

/**
 * Marks a control as busy while `work` runs, and ignores it meanwhile. `disabled` would take the focus away.
 * @param {HTMLElement} control
 * @param {() => unknown} work
 */
export async function whileBusy(control, work) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    await work();
  } finally {
    control.ariaBusy = null;
  }
}

/** @param {Action} action */
export function button({ label, run, icon: iconName, subject, style = "" }) {
  const isIconOnly = style.includes("icon-only");
  const name = subject ? `${label} ${subject}` : label;
  const element = h(
    "button",
    { type: "button", class: `button ${style}`, "aria-label": name, title: isIconOnly && label },
    iconName && icon(iconName),
    !isIconOnly && label,
  );
  element.addEventListener("click", () => whileBusy(element, run).catch((error) => toast(messageOf(error), "error")));
  return element;
}

/**
 * @param {string} text
 * @param {string} subject
 */
export function copyButton(text, subject) {
  const run = async () => {
    if (!isSecureContext) throw new Error("The browser copies only on HTTPS or localhost. Select the text instead.");
    await navigator.clipboard.writeText(text);
    toast(`Copied ${subject}`);
  };
  return button({ label: "Copy", subject, icon: "copy", style: "quiet small icon-only", run });
}

/**
 * @param {Child} text
 * @param {string} [tone] `good`, `warn`, `bad` or `info`.
 */
export function badge(text, tone = "") {
  return h("span", { class: `badge ${tone}` }, text);
}

/** @param {string} status A sandbox's, a build's or a node's. */
export function statusBadge(status) {
  return h("span", { class: `badge status ${STATUS_TONES[status] ?? ""}` }, capitalized(status));
}

/**
 * A row of buttons, of which one is chosen.
 * @template {{ label: Child }} Choice
 * @param {string} label
 * @param {Choice[]} choices
 * @param {Choice} first
 * @param {(choice: Choice) => void} onChoose
 */
export function segmented(label, choices, first, onChoose) {
  const buttons = choices.map((choice) => {
    const element = h("button", { type: "button", "aria-pressed": String(choice === first) }, choice.label);
    element.addEventListener("click", () => {
      for (const other of buttons) other.ariaPressed = String(other === element);
      onChoose(choice);
    });
    return element;
  });
  return h("div", { class: "segmented", role: "group", "aria-label": label }, buttons);
}

/**
 * @param {string} label
 * @param {boolean} checked
 * @param {(checked: boolean) => void} onChange
 */
export function checkbox(label, checked, onChange) {
  const input = h("input", { type: "checkbox", checked, "aria-label": label });
  input.addEventListener("change", () => onChange(input.checked));
  return h("label", { class: "check" }, input, label);
}

/**
 * How much of a limit is in use.
 * @param {number} used
 * @param {number | undefined} limit `undefined` means unlimited.
 * @param {(amount: number) => string} describe
 */
export function meter(used, limit, describe) {
  const share = limit === undefined ? 0 : Math.min(1, used / Math.max(limit, 1));
  const bar = h("span", { class: share >= 0.9 ? "bad" : "" });
  bar.style.width = `${share * 100}%`;
  return h(
    "div",
    { class: "meter" },
    describe(used),
    h("span", { class: "muted" }, limit === undefined ? " · no limit" : ` of ${describe(limit)}`),
    h("div", { class: "meter-track" }, bar),
  );
}
