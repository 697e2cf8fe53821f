// The fields of a form.

import { h } from "./dom.js";

/** @import { Attributes } from "./dom.js" */
/** @typedef {{ hint?: string, half?: boolean }} Layout `half` puts two fields on a line. */

let lastId = 0;

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {Layout} layout
 */
function labelled(label, control, { hint, half }) {
  control.id = `field-${++lastId}`;
  const hintId = `${control.id}-hint`;
  if (hint) control.setAttribute("aria-describedby", hintId);
  return h(
    "div",
    { class: half ? "field half" : "field" },
    h("label", { for: control.id }, label),
    control,
    hint && h("small", { id: hintId }, hint),
  );
}

/**
 * @param {string} label
 * @param {Attributes} attributes
 * @param {Layout} [layout]
 */
export function textField(label, attributes, layout = {}) {
  return labelled(
    label,
    h("input", { type: "text", spellcheck: "false", autocapitalize: "off", ...attributes }),
    layout,
  );
}

/**
 * A whole number, from 1 unless `min` says otherwise.
 * @param {string} label
 * @param {Attributes} attributes
 * @param {Layout} [layout]
 */
export function numberField(label, attributes, layout = {}) {
  return labelled(label, h("input", { type: "number", min: 1, ...attributes }), layout);
}

/**
 * @param {string} label
 * @param {Attributes} attributes
 * @param {Layout} [layout]
 */
export function linesField(label, attributes, layout = {}) {
  return labelled(label, h("textarea", { rows: 3, spellcheck: "false", autocapitalize: "off", ...attributes }), layout);
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Record<string, string>} choices Their labels, by value.
 * @param {Layout} [layout]
 */
export function choiceField(label, name, choices, layout = {}) {
  const options = Object.entries(choices).map(([value, text]) => h("option", { value }, text));
  return labelled(label, h("select", { name }, options), layout);
}

/**
 * An empty field asks for the daemon's default.
 * @param {string} value
 */
export function optionalNumber(value) {
  return value === "" ? undefined : Number(value);
}

/** @param {string} value */
export function linesOf(value) {
  return value
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
}
