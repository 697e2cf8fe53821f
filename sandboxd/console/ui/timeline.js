// A live history, newest first, of one sandbox or of many.

import { followHistory } from "../api/history.js";
import { messageOf } from "../api/http.js";
import { repeat } from "../api/polling.js";
import { badge, segmented } from "./controls.js";
import { fill, h } from "./dom.js";
import { capitalized, duration, number } from "./format.js";
import { icon } from "./icons.js";
import { linkTo } from "./links.js";
import { emptyState, loading, problemSlot } from "./states.js";
import { clockTime } from "./time.js";

/** @import { Decision, Entry } from "../api/types.js" */
/** @import { Child } from "./dom.js" */
/** @import { IconName } from "./icons.js" */

/** @typedef {{ icon: IconName, tone: string, main: Child, notes?: Child }} Description */
/** @typedef {{ entry: Entry, time: string, count: number, element: HTMLElement }} Item */
/** @typedef {{ path: string, tenant: string, namesSandboxes: boolean, command: string }} Source */

const MAX_ITEMS = 500;
const RETRY_MS = 3000;
const FILTERS = [
  { label: "All", kinds: undefined },
  { label: "Commands", kinds: "command,cell" },
  { label: "Network", kinds: "network" },
  { label: "State", kinds: "state" },
];
/** @type {Record<string, IconName | undefined>} */
const STATE_ICONS = { running: "play", paused: "pause", suspended: "moon", lost: "alert", ended: "stop" };
/** @type {Record<string, IconName | undefined>} */
const CAUSE_ICONS = { checkpoint: "flag", snapshot: "camera", rolled_back: "undo", settings: "clock" };
/** @type {Record<string, string | undefined>} */
const LEVEL_TONES = { warn: "warn", error: "bad" };

/**
 * What a guest asked for, such as `GET example.com/v1`.
 * @param {Decision} decision
 */
export function targetOf({ method, host, port, path }) {
  const suffix = port && !(method && [80, 443].includes(port)) ? `:${port}` : "";
  return `${method ? `${method} ` : ""}${host}${suffix}${path ?? ""}`;
}

/** @param {Entry} entry */
function outcomeOf({ outcome, exitCode, signal, error }) {
  switch (outcome) {
    case undefined:
      return { text: "Started", tone: "info" };
    case "exited":
      return { text: `Exit ${exitCode}`, tone: exitCode === 0 ? "good" : "bad" };
    case "ok":
      return { text: "OK", tone: "good" };
    case "signalled":
      return { text: `Signal ${signal}`, tone: "bad" };
    case "out_of_memory":
      return { text: "Out of memory", tone: "bad" };
    case "error":
      return { text: error ?? "Error", tone: "bad" };
    default:
      return { text: capitalized(outcome), tone: "" };
  }
}

/**
 * @param {Entry} entry
 * @returns {Description}
 */
function describeRun(entry) {
  const { text, tone } = outcomeOf(entry);
  const took = entry.durationMs !== undefined && duration(entry.durationMs);
  return {
    icon: entry.kind === "cell" ? "code" : "terminal",
    tone: "",
    main: entry.text ? h("code", {}, entry.text) : h("span", { class: "muted" }, `A ${entry.kind}`),
    notes: [
      h("span", { class: "muted" }, [entry.language ?? entry.user, took].filter(Boolean).join(" · ")),
      badge(text, tone),
    ],
  };
}

/**
 * @param {Entry} entry
 * @returns {Description}
 */
function describe(entry) {
  const { decision } = entry;
  if (entry.run) return describeRun(entry);
  if (decision) {
    return {
      icon: decision.allowed ? "globe" : "denied",
      tone: decision.allowed ? "" : "bad",
      main: [h("code", {}, targetOf(decision)), !decision.allowed && h("small", {}, decision.reason)],
      notes: [
        h("span", { class: "muted" }, decision.kind),
        decision.allowed ? badge("Allowed") : badge("Denied", "bad"),
      ],
    };
  }
  const [summary, ...rest] = entry.message.split("\n");
  return {
    icon: CAUSE_ICONS[entry.cause ?? ""] ?? STATE_ICONS[entry.state ?? ""] ?? "alert",
    tone: LEVEL_TONES[entry.level] ?? "accent",
    main: [h("span", {}, capitalized(summary)), rest.length > 0 && h("pre", {}, rest.join("\n"))],
  };
}

/** The rows of a timeline. A command's end replaces its start, and a repeated decision is counted. */
class Items {
  /** Oldest first. @type {Item[]} */
  all = [];
  /** @type {Map<string, string>} */
  #names = new Map();
  #namesSandboxes;

  /** @param {boolean} namesSandboxes */
  constructor(namesSandboxes) {
    this.#namesSandboxes = namesSandboxes;
  }

  /** @param {Entry} entry */
  add(entry) {
    if (entry.name) this.#names.set(entry.sandboxID, entry.name);
    const isSameSandbox = (/** @type {Item} */ item) => item.entry.sandboxID === entry.sandboxID;
    const start = entry.outcome && this.all.findLast((item) => item.entry.run === entry.run && isSameSandbox(item));
    const last = this.all.at(-1);
    if (start) {
      Object.assign(start, this.#item({ ...start.entry, ...entry }, start.time, 1));
    } else if (entry.decision && last && isSameSandbox(last) && last.entry.message === entry.message) {
      Object.assign(last, this.#item(entry, entry.time, last.count + 1));
    } else {
      this.all.push(this.#item(entry, entry.time, 1));
    }
    if (this.all.length > MAX_ITEMS) this.#names.delete(this.all.shift()?.entry.sandboxID ?? "");
  }

  /**
   * @param {Entry} entry
   * @param {string} time
   * @param {number} count
   * @returns {Item}
   */
  #item(entry, time, count) {
    const description = describe(entry);
    const id = entry.sandboxID;
    const element = h(
      "li",
      {},
      clockTime(time),
      h("span", { class: `timeline-icon ${description.tone}` }, icon(description.icon)),
      this.#namesSandboxes &&
        h("a", { class: "timeline-sandbox", href: linkTo(["sandboxes", id]) }, this.#names.get(id) ?? id),
      h("div", { class: "timeline-main" }, description.main),
      h("div", { class: "timeline-notes" }, count > 1 && badge(`× ${number(count)}`), description.notes),
    );
    return { entry, time, count, element };
  }
}

/**
 * @param {Source} source
 * @param {string | undefined} kinds
 * @param {AbortSignal} signal
 */
function feed({ path, tenant, namesSandboxes, command }, kinds, signal) {
  const problem = problemSlot();
  const content = h("div", { class: "slot" }, loading());
  const list = h("ol", { class: "card timeline", "aria-label": "History" });
  const empty = emptyState({ icon: "activity", title: "Nothing yet", text: "Entries appear here as they happen." });
  const footnote = h(
    "p",
    { class: "footnote" },
    "Only the newest entries are here. ",
    h("code", {}, command),
    " has more.",
  );

  void repeat(RETRY_MS, signal, async () => {
    const items = new Items(namesSandboxes);
    let count = 0;
    try {
      for await (const entries of followHistory(path, { tenant, kinds, backlog: MAX_ITEMS, signal })) {
        for (const entry of entries) items.add(entry);
        count += entries.length;
        fill(list, items.all.map((item) => item.element).reverse());
        fill(content, count > 0 ? list : empty, count >= MAX_ITEMS && footnote);
        problem.show("");
      }
    } catch (error) {
      if (!list.isConnected) fill(content);
      problem.show(messageOf(error));
    }
  });
  return [problem.element, content];
}

/**
 * @param {Source} source
 * @param {AbortSignal} signal
 */
export function timeline(source, signal) {
  const content = h("div", { class: "stack" });
  let shown = new AbortController();
  /** @param {(typeof FILTERS)[number]} filter */
  function show({ kinds }) {
    shown.abort();
    shown = new AbortController();
    fill(content, feed(source, kinds, AbortSignal.any([signal, shown.signal])));
  }
  show(FILTERS[0]);
  return h(
    "div",
    { class: "stack" },
    h("div", { class: "toolbar" }, segmented("Kind", FILTERS, FILTERS[0], show)),
    content,
  );
}
