// The frame of a screen: its heading, and its cards.

import { currentTenant, identity, scope } from "../api/session.js";
import { h } from "./dom.js";
import { capitalized } from "./format.js";
import { linkTo } from "./links.js";

/** @import { Child } from "./dom.js" */

/**
 * Also sets the tab's title.
 * @param {object} options
 * @param {string} options.title
 * @param {string} [options.section] The list that this screen belongs to.
 * @param {Child} [options.badge]
 * @param {Child} [options.text]
 * @param {Child} [options.actions]
 */
export function pageHeader({ title, section, badge, text, actions }) {
  document.title = `${title} · sandboxd`;
  return h(
    "header",
    { class: "page-header" },
    h(
      "div",
      { class: "page-heading" },
      section && h("a", { class: "back", href: linkTo([section]) }, capitalized(section)),
      h("div", { class: "page-title" }, h("h1", {}, title), badge),
      text && h("div", { class: "page-text" }, text),
    ),
    h("div", { class: "actions" }, actions),
  );
}

/** Names the tenant whose things a screen shows, if that may be a surprise. */
export function tenantBadge() {
  return scope() !== identity().tenant && h("span", { class: "badge" }, `Tenant ${currentTenant()}`);
}

/**
 * @param {string} title
 * @param {Child} actions
 * @param {Child[]} content
 */
export function card(title, actions, ...content) {
  const header = h("header", { class: "card-header" }, h("h2", {}, title), h("div", { class: "actions" }, actions));
  return h("section", { class: "card", "aria-label": title }, header, content);
}
