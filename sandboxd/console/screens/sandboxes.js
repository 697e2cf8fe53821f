// The live list of sandboxes. Searching and filtering happen in the browser, on a copy of the list.

import { messageOf } from "../api/http.js";
import { MAX_ENDED, SandboxIndex } from "../api/sandbox-index.js";
import { ALL_TENANTS, scope } from "../api/session.js";
import { button, segmented, statusBadge } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { capitalized, machineSize, mebibytes, number, plural } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { linkTo } from "../ui/links.js";
import { pageHeader } from "../ui/page.js";
import { emptyState, loading, problemSlot } from "../ui/states.js";
import { relativeTime } from "../ui/time.js";
import { VirtualList } from "../ui/virtual-list.js";
import { openCreateSandbox } from "./create-sandbox.js";
import { nameOf, stateActions } from "./sandbox-actions.js";

/** @import { Row } from "../api/sandbox-index.js" */
/** @import { View } from "../router.js" */

// "active" is every state but "ended".
const STATES = ["active", "running", "paused", "suspended", "lost", "ended"];

/** @param {Row} row */
function nameCell(row) {
  const labels = Object.entries(row.metadata).map(([key, value]) => `${key}=${value}`);
  const notes = [scope() === ALL_TENANTS && row.tenant, row.name && row.sandboxID, ...labels].filter(Boolean);
  return [h("a", { href: linkTo(["sandboxes", row.sandboxID]) }, nameOf(row)), h("small", {}, notes.join(" · "))];
}

/** @param {Row} row */
function endCell(row) {
  if (row.status === "ended") return [relativeTime(row.endedAt), h("small", { title: row.endMessage }, row.endMessage)];
  return (row.status === "running" || row.status === "paused") && relativeTime(row.endAt);
}

/** @param {Row} row */
function actionsCell(row) {
  // The index hears of each change by itself.
  const actions = stateActions(row, () => {});
  return actions.map((action) => button({ ...action, subject: nameOf(row), style: "quiet small icon-only" }));
}

/** @type {ConstructorParameters<typeof VirtualList<Row>>[1]} */
const COLUMNS = [
  { heading: "Sandbox", class: "cell-name", cell: nameCell },
  { heading: "State", class: "cell-state", cell: (row) => statusBadge(row.status) },
  { heading: "Template", class: "cell-template", cell: (row) => row.templateID },
  { heading: "Size", class: "cell-size", cell: machineSize },
  { heading: "Created", class: "cell-created", cell: (row) => relativeTime(row.startedAt) },
  { heading: "Ends", class: "cell-ends", cell: endCell },
  { heading: h("span", { class: "unseen" }, "Actions"), class: "cell-actions", cell: actionsCell },
];

function createButton() {
  return button({ label: "New sandbox", icon: "plus", style: "primary", run: () => openCreateSandbox() });
}

/** @param {Row[]} rows */
function totalsOf(rows) {
  const inMemory = rows.filter((row) => row.status === "running" || row.status === "paused");
  const cpus = inMemory.reduce((sum, row) => sum + row.cpuCount, 0);
  const memory = inMemory.reduce((sum, row) => sum + row.memoryMB, 0);
  return `${number(inMemory.length)} in memory, with ${plural(cpus, "vCPU")} and ${mebibytes(memory)}`;
}

/** @param {boolean} isFiltered */
function nothingToShow(isFiltered) {
  if (isFiltered) {
    return emptyState({ icon: "search", title: "No sandbox matches", text: "Try other words, or another state." });
  }
  return emptyState({
    icon: "box",
    title: "No sandboxes",
    text: "Create one here, with E2B's SDKs, or in a shell. It appears in this list at once.",
    command: "sandboxd create --name first",
  });
}

/**
 * Gives the focus to the search field when the user presses `/`.
 * @param {HTMLInputElement} search
 * @param {AbortSignal} signal
 */
function focusOnSlash(search, signal) {
  /** @param {KeyboardEvent} event */
  function onKey(event) {
    const isTyping = event.target instanceof Element && event.target.closest("input, select, dialog");
    if (event.key !== "/" || isTyping) return;
    event.preventDefault();
    search.focus();
  }
  document.addEventListener("keydown", onKey, { signal });
}

/** @param {View} view */
export function sandboxesScreen({ root, signal, place }) {
  const states = STATES.map((name) => {
    const count = h("span", { class: "count" });
    return { name, count, label: [capitalized(name), count] };
  });
  let state = states.find(({ name }) => name === place.query.get("state")) ?? states[0];
  const search = h("input", {
    type: "search",
    "aria-label": "Search",
    placeholder: "Search names, ids, templates and labels",
    value: place.query.get("search"),
  });
  const totals = h("span", {}, "Loading…");
  const problem = problemSlot();
  const content = h("div", { class: "list-area" });
  const footnote = h("p", { class: "footnote", role: "status" });
  const list = new VirtualList("Sandboxes", COLUMNS, signal);

  const active = new SandboxIndex({ tenant: scope(), ended: false, signal, onChange: draw });
  /** Read only once it is asked for. @type {SandboxIndex | undefined} */
  let ended;

  function chosenIndex() {
    if (state.name !== "ended") return active;
    ended ??= new SandboxIndex({ tenant: scope(), ended: true, signal, onChange: draw });
    return ended;
  }

  /**
   * @param {Row[]} rows
   * @param {string} name
   */
  function inState(rows, name) {
    return name === "active" ? rows : rows.filter((row) => row.status === name);
  }

  function draw() {
    const index = chosenIndex();
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const rows = inState(index.sorted, state.name).filter((row) =>
      words.every((word) => row.searchText.includes(word)),
    );

    if (rows.length > 0) fill(content, list.element);
    else if (index.isComplete) fill(content, nothingToShow(words.length > 0 || state !== states[0]));
    else fill(content, !index.error && loading());
    list.show(rows);

    for (const { name, count } of states) {
      if (name !== "ended") count.textContent = number(inState(active.sorted, name).length);
    }
    totals.textContent = totalsOf(active.sorted);
    const isCut = index === ended && index.sorted.length >= MAX_ENDED;
    const remark = !index.isComplete ? " so far" : isCut ? `, among the newest ${number(MAX_ENDED)}` : "";
    footnote.textContent = rows.length > 0 ? plural(rows.length, "sandbox", "sandboxes") + remark : "";
    problem.show(index.error ? messageOf(index.error) : "");
  }

  function applyFilter() {
    list.scrollToTop();
    draw();
    // So that the Back button returns to the same rows.
    const query = { state: state === states[0] ? "" : state.name, search: search.value };
    history.replaceState(null, "", linkTo(["sandboxes"], query));
  }

  search.addEventListener("input", applyFilter);
  search.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    list.focusRow(0);
  });
  focusOnSlash(search, signal);
  const stateFilter = segmented("State", states, state, (choice) => {
    state = choice;
    applyFilter();
  });

  root.classList.add("fills-window");
  root.append(
    pageHeader({ title: "Sandboxes", text: totals, actions: createButton() }),
    h(
      "div",
      { class: "toolbar" },
      h("div", { class: "search" }, icon("search"), search, h("kbd", {}, "/")),
      stateFilter,
    ),
    problem.element,
    content,
    footnote,
  );
  draw();
}
