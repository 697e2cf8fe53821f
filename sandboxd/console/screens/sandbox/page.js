// One sandbox: its heading, which stays current, and its tabs.

import { call, callSandbox } from "../../api/client.js";
import { hasStatus, messageOf, route } from "../../api/http.js";
import { repeat, rest } from "../../api/polling.js";
import { ALL_TENANTS, identity } from "../../api/session.js";
import { button, copyButton, statusBadge } from "../../ui/controls.js";
import { openDialog } from "../../ui/dialog.js";
import { fill, h } from "../../ui/dom.js";
import { numberField } from "../../ui/fields.js";
import { capitalized, machineSize } from "../../ui/format.js";
import { linkTo } from "../../ui/links.js";
import { pageHeader } from "../../ui/page.js";
import { emptyState, loading, notice, problemSlot } from "../../ui/states.js";
import { relativeTime } from "../../ui/time.js";
import { nameOf, stateActions } from "../sandbox-actions.js";
import { changesTab } from "./changes.js";
import { filesTab } from "./files.js";
import { historyTab } from "./history.js";
import { networkTab } from "./network.js";
import { portsTab } from "./ports.js";
import { terminalTab } from "./terminal.js";
import { treeTab } from "./tree.js";
import { usageTab } from "./usage.js";

/** @import { Sandbox, Status } from "../../api/types.js" */
/** @import { View } from "../../router.js" */
/** @import { Child } from "../../ui/dom.js" */
/** @import { Place } from "../../ui/links.js" */

/**
 * @typedef {object} TabView What a tab is given. A tab is drawn anew when the sandbox's state changes.
 * @property {Sandbox} sandbox
 * @property {URLSearchParams} query
 * @property {AbortSignal} signal
 */
/** @typedef {{ show: (view: TabView) => Child, states?: Status[] }} Tab `states` are those in which it works. */

const REFRESH_MS = 2000;
/** @type {Map<string, Tab>} */
const TABS = new Map([
  ["history", { show: historyTab }],
  ["usage", { show: usageTab, states: ["running", "paused", "suspended"] }],
  ["terminal", { show: terminalTab, states: ["running"] }],
  ["files", { show: filesTab, states: ["running"] }],
  ["network", { show: networkTab }],
  ["ports", { show: portsTab, states: ["running", "paused", "suspended"] }],
  ["changes", { show: changesTab, states: ["running"] }],
  ["tree", { show: treeTab }],
]);

/**
 * Finds a sandbox in any state. For an administrator, it may be any tenant's.
 * @param {string} id
 * @param {AbortSignal} signal
 * @returns {Promise<Sandbox>}
 */
async function find(id, signal) {
  const options = { tenant: ALL_TENANTS, signal };
  try {
    return await call("GET", route`/sandboxes/${id}`, options);
  } catch (error) {
    if (!hasStatus(error, 404)) throw error;
    /** @type {Sandbox[]} */
    const ended = await call("GET", "/v2/sandboxes", { ...options, query: { called: id, state: "lost,ended" } });
    const sandbox = ended.find(({ sandboxID }) => sandboxID === id);
    if (!sandbox) throw error;
    return sandbox;
  }
}

/**
 * @param {Sandbox} sandbox
 * @param {() => Promise<void>} refresh
 */
function timeoutButton(sandbox, refresh) {
  const ask = () =>
    openDialog({
      title: "Set the timeout",
      fields: numberField("Minutes from now", { name: "minutes", value: 60, required: true }),
      submit: "Set",
      run: ({ minutes }) =>
        callSandbox(sandbox, "POST", "/timeout", { json: { timeout: Number(minutes) * 60 } }).then(refresh),
    });
  return button({ label: "Timeout", icon: "clock", run: ask });
}

/**
 * @param {Sandbox} sandbox
 * @param {() => Promise<void>} refresh
 */
function heading(sandbox, refresh) {
  const { status, mishap, endMessage } = sandbox;
  const isRunning = status === "running";
  const facts = [
    [h("code", {}, sandbox.sandboxID), copyButton(sandbox.sandboxID, "the id")],
    sandbox.tenant !== identity().tenant && `Tenant ${sandbox.tenant}`,
    machineSize(sandbox),
    isRunning && [
      sandbox.lifecycle.onTimeout === "kill" ? "Times out" : "Suspends",
      "\u00a0",
      relativeTime(sandbox.endAt),
    ],
    status === "ended" && ["Ended\u00a0", relativeTime(sandbox.endedAt), endMessage && `: ${endMessage}`],
  ];
  return [
    pageHeader({
      title: nameOf(sandbox),
      section: "sandboxes",
      badge: statusBadge(status),
      text: facts.map((fact) => fact && h("span", { class: "fact" }, fact)),
      actions: [isRunning && timeoutButton(sandbox, refresh), stateActions(sandbox, refresh).map(button)],
    }),
    mishap && notice(isRunning ? "info" : "error", mishap),
  ];
}

/**
 * What a tab shows in a state in which it cannot work.
 * @param {Sandbox} sandbox
 * @param {() => Promise<void>} refresh
 */
function unavailable(sandbox, refresh) {
  const resume = stateActions(sandbox, refresh).find((action) => action.label === "Resume");
  if (!resume) {
    const title = sandbox.status === "lost" ? "This sandbox was lost" : "This sandbox has ended";
    return emptyState({ icon: "stop", title, text: "Its History, Network and Tree tabs still show what it did." });
  }
  const action = button({ ...resume, subject: nameOf(sandbox), style: "primary" });
  return emptyState({
    icon: "pause",
    title: `This sandbox is ${sandbox.status}`,
    text: "Resume it to use this tab.",
    action,
  });
}

/** @param {View} view */
export async function sandboxScreen({ root, signal, place: firstPlace, onMove }) {
  let place = firstPlace;
  fill(root, loading());
  let sandbox = await find(place.id, signal).finally(() => fill(root));

  const header = h("div", { class: "stack" });
  const problem = problemSlot();
  const links = [...TABS.keys()].map((name) =>
    h("a", { href: linkTo(["sandboxes", place.id, name]), "data-tab": name }, capitalized(name)),
  );
  const tabs = h("nav", { class: "tabs", "aria-label": "Tabs" }, links);
  const panel = h("div", { class: "stack panel", tabindex: -1 });
  let shownTab = new AbortController();
  /** The terminal's shell lives on while the user looks at other tabs. @type {Child} */
  let terminal = null;
  let terminalLife = new AbortController();

  function showTab() {
    shownTab.abort();
    shownTab = new AbortController();
    const name = TABS.has(place.tab) ? place.tab : "history";
    const tab = /** @type {Tab} */ (TABS.get(name));
    for (const link of links) {
      link.ariaCurrent = link.dataset.tab === name ? "page" : null;
      if (link.ariaCurrent) tabs.scrollLeft = link.offsetLeft - tabs.clientWidth / 3;
    }
    /** @param {AbortController} life */
    const show = (life) => tab.show({ sandbox, query: place.query, signal: AbortSignal.any([signal, life.signal]) });
    if (tab.states && !tab.states.includes(sandbox.status)) {
      fill(panel, unavailable(sandbox, refresh));
    } else if (name === "terminal") {
      terminal ??= show(terminalLife);
      fill(panel, terminal);
      panel.querySelector("textarea")?.focus({ preventScroll: true });
    } else {
      fill(panel, show(shownTab));
    }
  }

  let latest = 0;
  async function refresh() {
    const turn = ++latest;
    try {
      const found = await find(place.id, signal);
      if (turn !== latest) return;
      const previous = sandbox;
      sandbox = found;
      problem.show("");
      if (JSON.stringify(sandbox) !== JSON.stringify(previous)) fill(header, heading(sandbox, refresh));
      if (sandbox.status === previous.status) return;
      terminalLife.abort();
      terminalLife = new AbortController();
      terminal = null;
      showTab();
    } catch (error) {
      problem.show(messageOf(error));
    }
  }

  fill(header, heading(sandbox, refresh));
  fill(root, header, problem.element, tabs, panel);
  showTab();
  onMove((/** @type {Place} */ next) => {
    place = next;
    showTab();
  });
  await rest(REFRESH_MS, signal);
  await repeat(REFRESH_MS, signal, refresh);
}
