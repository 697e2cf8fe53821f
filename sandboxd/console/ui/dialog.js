// Modal dialogs: forms, and the question before anything is destroyed.

import { messageOf } from "../api/http.js";
import { whileBusy } from "./controls.js";
import { fill, h } from "./dom.js";
import { notice } from "./states.js";
import { toast } from "./toast.js";

/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} DialogOptions
 * @property {string} title
 * @property {Child} [text]
 * @property {Child} [fields]
 * @property {string} submit The main button's label.
 * @property {(values: Record<string, string>) => unknown} [run] Its error is shown in the dialog, which then stays open.
 * @property {"danger" | "caution"} [risk] Either gives the focus to Cancel, so that a stray Enter does no harm.
 */

/** @param {DialogOptions} options */
export function openDialog({ title, text, fields, submit, run, risk }) {
  const problem = h("div", { class: "slot" });
  const cancel = h("button", { type: "button", class: "button", autofocus: Boolean(risk) }, "Cancel");
  const confirm = h("button", { type: "submit", class: `button primary ${risk ?? ""}` }, submit);
  const form = h(
    "form",
    { class: "stack", autocomplete: "off" },
    h("h2", {}, title),
    text && h("p", { class: "dialog-text" }, text),
    fields && h("div", { class: "fields" }, fields),
    problem,
    h("footer", { class: "actions" }, run && cancel, confirm),
  );
  const dialog = h("dialog", { "aria-label": title }, form);

  async function send() {
    fill(problem);
    const values = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)]));
    try {
      await run?.(values);
      dialog.close();
    } catch (error) {
      if (dialog.open) fill(problem, notice("error", messageOf(error)));
      else toast(messageOf(error), "error");
    }
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    void whileBusy(confirm, send);
  });
  cancel.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
