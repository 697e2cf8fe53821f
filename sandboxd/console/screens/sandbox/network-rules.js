// The card that shows and changes a sandbox's network rules.

import { callSandbox } from "../../api/client.js";
import { changeRule, rulesOf } from "../../api/network-rules.js";
import { button } from "../../ui/controls.js";
import { openDialog } from "../../ui/dialog.js";
import { h } from "../../ui/dom.js";
import { choiceField, textField } from "../../ui/fields.js";
import { live } from "../../ui/live.js";
import { card } from "../../ui/page.js";
import { removeButton } from "../collection.js";

/** @import { Network, Sandbox } from "../../api/types.js" */
/** @import { Child } from "../../ui/dom.js" */

/**
 * @param {string} title
 * @param {Child[]} items
 */
function group(title, items) {
  const rows = items.map((item) => h("li", {}, item));
  return rows.length > 0 && h("div", { class: "rules" }, h("h3", {}, title), h("ul", { "aria-label": title }, rows));
}

/**
 * @param {string} name
 * @param {string} note
 */
function noted(name, note) {
  return h("div", {}, h("code", {}, name), h("small", {}, note));
}

/**
 * @param {Sandbox} sandbox
 * @param {AbortSignal} signal
 */
export function rulesCard(sandbox, signal) {
  /** @param {string} rule */
  function removable(rule) {
    const text = "The sandbox's other rules then decide about this traffic.";
    const remove = () => changeRule(sandbox, rule, "remove");
    return [h("code", {}, rule), removeButton({ name: rule, text, remove, refresh: content.refresh })];
  }

  /**
   * @param {Network} network
   * @returns {Child}
   */
  function render(network) {
    const { allowOut, denyOut, policy } = rulesOf(network);
    const always = [...allowOut, ...policy.always];
    const secrets = network.secrets.map(({ name, hosts }) => noted(name, `For ${hosts.join(", ")}`));
    const headers = Object.entries(network.rules).map(([host, rules]) => {
      return noted(host, rules.flatMap((rule) => Object.keys(rule.transform.headers)).join(", "));
    });
    const summary = always.length + policy.allow.length > 0 ? "All else is denied." : "Nothing is allowed.";
    return [
      group("Always allowed", always.map(removable)),
      group("Denied", [...denyOut, ...policy.deny].map(removable)),
      group("Allowed", policy.allow.map(removable)),
      group("Secrets", secrets),
      group("Headers that are set", headers),
      h("p", { class: "muted" }, summary, network.policy === null && " The operator's default applies."),
    ];
  }

  async function load() {
    /** @type {Sandbox} */
    const current = await callSandbox(sandbox, "GET", "", { signal });
    return current.network;
  }

  const content = live({ signal, load, render, seconds: 5 });
  const ask = () =>
    openDialog({
      title: "Add a rule",
      fields: [
        textField(
          "Rule",
          { name: "rule", required: true },
          { hint: "Such as example.com, *.example.com or tcp://db.example.com:5432" },
        ),
        choiceField("Effect", "effect", { allow: "Allow", deny: "Deny" }),
      ],
      submit: "Add",
      run: ({ rule, effect }) =>
        changeRule(sandbox, rule.trim(), effect === "deny" ? "deny" : "allow").then(content.refresh),
    });
  const add = button({ label: "Add a rule", icon: "plus", style: "small", run: ask });
  return { element: card("Rules", add, h("div", { class: "card-body" }, content.element)), refresh: content.refresh };
}
