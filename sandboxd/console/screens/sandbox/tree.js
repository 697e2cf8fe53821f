// A sandbox's snapshots, checkpoints and forks as a tree that one can step back into.

import { call, callSandbox } from "../../api/client.js";
import { route } from "../../api/http.js";
import { badge, button, statusBadge } from "../../ui/controls.js";
import { openDialog } from "../../ui/dialog.js";
import { h } from "../../ui/dom.js";
import { numberField, textField } from "../../ui/fields.js";
import { capitalized, plural } from "../../ui/format.js";
import { icon } from "../../ui/icons.js";
import { linkTo } from "../../ui/links.js";
import { live } from "../../ui/live.js";
import { notice } from "../../ui/states.js";
import { relativeTime } from "../../ui/time.js";
import { toast } from "../../ui/toast.js";
import { removeButton } from "../collection.js";
import { openCreateSandbox } from "../create-sandbox.js";
import { nameOf } from "../sandbox-actions.js";
import { shortName } from "../snapshots.js";
import { isSandbox, isSuperseded, layOut } from "./tree-layout.js";

/** @import { Sandbox, TreeNode } from "../../api/types.js" */
/** @import { Child } from "../../ui/dom.js" */
/** @import { IconName } from "../../ui/icons.js" */
/** @import { TabView } from "./page.js" */
/** @import { Step } from "./tree-layout.js" */
/** @typedef {{ sandbox: Sandbox, refresh: () => Promise<void> }} Tree */

/** @type {Record<string, IconName | undefined>} */
const ICONS = { sandbox: "box", fork: "fork", snapshot: "camera", checkpoint: "flag", suspend: "moon" };

/** @param {Sandbox} sandbox */
function exists({ status }) {
  return status !== "ended" && status !== "lost";
}

/** @param {TreeNode} node A snapshot or a checkpoint. */
function titleOf({ id, kind, name }) {
  if (kind === "snapshot") return shortName(name ?? id);
  return `${capitalized(kind)} ${id.slice(id.indexOf("@") + 1)}`;
}

/**
 * @param {Tree} tree
 * @param {TreeNode} node
 */
function keptActions({ sandbox, refresh }, node) {
  const title = titleOf(node);
  const rollBack = () =>
    openDialog({
      title: `Roll ${nameOf(sandbox)} back to ${title}?`,
      text: "Its memory and disk become as they were then. To keep its present state too, take a snapshot first.",
      submit: "Roll back",
      risk: "danger",
      async run() {
        await callSandbox(sandbox, "POST", "/rollback", { json: { snapshotID: node.id } });
        toast(`Rolled back to ${title}`);
        await refresh();
      },
    });
  const start = () => openCreateSandbox(node.id, sandbox.tenant);
  return [
    node.kind === "snapshot" &&
      removeButton({
        name: title,
        text: "No sandbox can start from this snapshot, or roll back to it, afterwards.",
        remove: () => call("DELETE", route`/templates/${node.id}`, { tenant: sandbox.tenant }),
        refresh,
      }),
    exists(sandbox) &&
      button({ label: "Roll back", subject: `to ${title}`, icon: "undo", style: "small", run: rollBack }),
    button({ label: "Start from", subject: title, icon: "play", style: "small", run: start }),
  ];
}

/**
 * @param {Tree} tree
 * @param {Step} step
 * @returns {Child}
 */
function labelOf({ sandbox }, { node, count }) {
  const isCurrent = node.sandboxID === sandbox.sandboxID;
  if (node.kind === "now") return [h("strong", {}, "Now"), h("span", { class: "muted" }, nameOf(node))];
  if (isSandbox(node)) {
    const href = linkTo(["sandboxes", node.id, "tree"]);
    return [
      isCurrent ? h("strong", {}, nameOf(node)) : h("a", { class: "strong", href }, nameOf(node)),
      node.kind === "fork" && badge("Fork"),
      statusBadge(node.status ?? "ended"),
    ];
  }
  if (isSuperseded(node)) {
    return h("span", { class: "muted" }, `${count > 1 ? plural(count, "checkpoint") : titleOf(node)}, not kept`);
  }
  return [
    h("strong", {}, titleOf(node)),
    node.kind === "snapshot" && badge(node.kept ? "Snapshot" : "Removed snapshot"),
  ];
}

/**
 * @param {Tree} tree
 * @param {Step[]} line
 * @returns {HTMLElement}
 */
function lineElement(tree, line) {
  const items = line.map((step) => {
    const { node } = step;
    const iconName = !isSuperseded(node) && ICONS[node.kind];
    const classes = [node.kind, node.kept && "kept", node.sandboxID === tree.sandbox.sandboxID && "current"];
    const row = h(
      "div",
      { class: `tree-node ${classes.filter(Boolean).join(" ")}` },
      h("span", { class: iconName ? "tree-icon" : "tree-dot" }, iconName && icon(iconName)),
      h("div", { class: "tree-label" }, labelOf(tree, step), relativeTime(node.createdAt)),
      node.kept && h("div", { class: "actions" }, keptActions(tree, node)),
    );
    return h(
      "li",
      {},
      row,
      step.branches.map((branch) => h("div", { class: "tree-branch" }, lineElement(tree, branch))),
    );
  });
  return h("ol", {}, items);
}

/** @param {Tree} tree */
function addingActions({ sandbox, refresh }) {
  const snapshot = () =>
    openDialog({
      title: "Take a snapshot",
      text: "It saves the memory and the disk, and is kept until you remove it.",
      fields: textField("Name", { name: "name", placeholder: "Optional" }),
      submit: "Take",
      run: ({ name }) =>
        callSandbox(sandbox, "POST", "/snapshots", { json: { name: name.trim() || undefined } }).then(refresh),
    });
  const fork = () =>
    openDialog({
      title: `Fork ${nameOf(sandbox)}`,
      text: "Each copy runs on from this moment, with the same processes.",
      fields: [
        numberField("Copies", { name: "count", value: 1, max: 100, required: true }, { half: true }),
        numberField("Timeout in minutes", { name: "minutes", value: 60, required: true }, { half: true }),
      ],
      submit: "Fork",
      async run({ count, minutes }) {
        const json = { count: Number(count), timeout: Number(minutes) * 60 };
        /** @type {{ error?: { message: string, detail?: string } }[]} */
        const copies = await callSandbox(sandbox, "POST", "/fork", { json });
        const errors = copies.flatMap(({ error }) => (error ? [error.detail ?? error.message] : []));
        if (errors.length > 0) toast(`${errors.length} of ${copies.length} failed: ${errors[0]}`, "error");
        await refresh();
      },
    });
  return [
    button({ label: "Checkpoint", icon: "flag", run: () => callSandbox(sandbox, "POST", "/checkpoint").then(refresh) }),
    button({ label: "Fork", icon: "fork", run: fork }),
    button({ label: "Take a snapshot", icon: "camera", style: "primary", run: snapshot }),
  ];
}

/** @param {TabView} view */
export function treeTab({ sandbox, signal }) {
  /** @type {Tree} */
  const tree = { sandbox, refresh: () => content.refresh() };

  /** @param {{ nodes: TreeNode[], truncated: boolean }} family */
  function render({ nodes, truncated }) {
    const line = lineElement(tree, layOut(nodes, sandbox.sandboxID));
    return [
      truncated && notice("info", `The family is larger than these ${plural(nodes.length, "node")}.`),
      h("section", { class: "card tree", "aria-label": "Tree" }, line),
    ];
  }

  const content = live({ signal, seconds: 3, load: () => callSandbox(sandbox, "GET", "/tree", { signal }), render });
  const hint = h(
    "span",
    { class: "muted" },
    "Roll back to a snapshot or a kept checkpoint, or start a new sandbox from it.",
  );
  const actions = h("div", { class: "actions" }, sandbox.status === "running" && addingActions(tree));
  return [h("div", { class: "toolbar" }, hint, actions), content.element];
}
