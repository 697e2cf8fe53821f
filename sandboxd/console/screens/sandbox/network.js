// The gateway's decisions for a sandbox, beside its rules.

import { callSandbox } from "../../api/client.js";
import { badge, button, segmented } from "../../ui/controls.js";
import { openDialog } from "../../ui/dialog.js";
import { h } from "../../ui/dom.js";
import { choiceField } from "../../ui/fields.js";
import { number } from "../../ui/format.js";
import { live } from "../../ui/live.js";
import { emptyState } from "../../ui/states.js";
import { table } from "../../ui/table.js";
import { clockTime } from "../../ui/time.js";
import { targetOf } from "../../ui/timeline.js";
import { toast } from "../../ui/toast.js";
import { rulesCard } from "./network-rules.js";

/** @import { Decision, Sandbox } from "../../api/types.js" */
/** @import { TabView } from "./page.js" */
/** @typedef {Decision & { count: number }} Group The latest of some decisions that are alike. */

const MAX_GROUPS = 200;
/** @type {{ label: string, includes: (decision: Decision) => boolean }[]} */
const FILTERS = [
  { label: "All", includes: () => true },
  { label: "Denied", includes: (decision) => !decision.allowed },
  { label: "Allowed", includes: (decision) => decision.allowed },
];

/**
 * @param {Decision[]} decisions Oldest first.
 * @returns {Group[]} Newest first.
 */
function grouped(decisions) {
  /** @type {Map<string, Group>} */
  const groups = new Map();
  for (const decision of decisions.toReversed()) {
    const key = JSON.stringify([decision.kind, targetOf(decision), decision.reason]);
    const group = groups.get(key) ?? { ...decision, count: 0 };
    group.count += 1;
    groups.set(key, group);
  }
  return [...groups.values()];
}

/**
 * Whether a rule is what the guest lacks. No rule helps against a limit, or a server that fails.
 * @param {Decision} decision
 */
function lacksRule({ allowed, reason }) {
  return !allowed && /^denied(: no rule| by the deny rule|: not valid HTTP)/.test(reason);
}

/**
 * The protocols that a rule can allow, with the likelier first. Null if there is nothing to choose.
 * @param {string} reason
 */
function protocolField(reason) {
  if (!reason.includes("`tcp://")) return null;
  const http = "HTTP and HTTPS, which the gateway inspects";
  const tcp = "Any protocol, such as SSH or a database's";
  return choiceField("Protocol", "protocol", reason.includes("` or `tcp://") ? { http, tcp } : { tcp });
}

/**
 * Asks first, as the guest chose the host, and rows move while the user aims at them.
 * @param {Sandbox} sandbox
 * @param {Decision} decision
 * @param {() => unknown} onAllowed
 */
function allowButton(sandbox, { host, port, reason }, onAllowed) {
  const ask = () =>
    openDialog({
      title: `Allow ${host}?`,
      text: `The sandbox can then send anything to this host${port ? ` on port ${port}` : ""}.`,
      fields: protocolField(reason),
      submit: "Allow",
      risk: "caution",
      async run({ protocol }) {
        const tcp = protocol === "tcp";
        const { rule } = await callSandbox(sandbox, "POST", "/network/allow", { json: { host, port, tcp } });
        toast(`Added the rule ${rule}`);
        await onAllowed();
      },
    });
  return button({ label: "Allow", subject: host, style: "small", run: ask });
}

/** @param {TabView} view */
export function networkTab({ sandbox, signal }) {
  const rules = sandbox.status === "ended" || sandbox.status === "lost" ? null : rulesCard(sandbox, signal);
  let filter = FILTERS[0];

  async function load() {
    /** @type {Decision[]} */
    const decisions = await callSandbox(sandbox, "GET", "/audit", { signal });
    return grouped(decisions.filter(filter.includes));
  }

  /** @param {Group[]} groups */
  function render(groups) {
    if (groups.length === 0) {
      const text = "Each lookup, connection and request of the sandbox appears here, with what the gateway decided.";
      return emptyState({ icon: "globe", title: "No decisions", text });
    }
    const rows = table("Decisions", groups.slice(0, MAX_GROUPS), {
      Target: (group) => [
        h("code", {}, targetOf(group)),
        h("small", {}, group.reason, group.secrets && ` · sent the secret ${group.secrets.join(", ")}`),
      ],
      Decision: (group) =>
        group.allowed
          ? badge("Allowed", "good")
          : badge(group.reason.startsWith("denied") ? "Denied" : "Failed", "bad"),
      Kind: (group) => group.kind,
      Times: (group) => number(group.count),
      Last: (group) => clockTime(group.time),
      Actions: (group) => rules && lacksRule(group) && allowButton(sandbox, group, rules.refresh),
    });
    const isCut = groups.length > MAX_GROUPS;
    return h(
      "div",
      { class: "card" },
      rows,
      isCut && h("p", { class: "footnote" }, `The newest ${MAX_GROUPS} targets.`),
    );
  }

  const decisions = live({ signal, load, render, seconds: 2 });
  const filters = segmented("Decision", FILTERS, filter, (choice) => {
    filter = choice;
    void decisions.refresh();
  });
  const main = h("div", { class: "stack" }, h("div", { class: "toolbar" }, filters), decisions.element);
  return rules ? h("div", { class: "with-aside" }, main, rules.element) : main;
}
