// What a sandbox has changed under its `cow` mounts, as a diff.

import { callSandbox } from "../../api/client.js";
import { button } from "../../ui/controls.js";
import { h } from "../../ui/dom.js";
import { number, plural } from "../../ui/format.js";
import { live } from "../../ui/live.js";
import { emptyState, notice } from "../../ui/states.js";

/** @import { ChangedFile, Sandbox } from "../../api/types.js" */
/** @import { TabView } from "./page.js" */

const FILES_OPEN_AT_FIRST = 10;
const MAX_LINES = 5000;
const HUNK = /^@@ -(\d+)(?:,\d+)? \+(\d+)/;
// The lines before the first hunk that only repeat the file's name.
const PREAMBLE = /^(diff |index |--- |\+\+\+ )/;

/**
 * @param {string} kind
 * @param {number | null} before The line's number in the old file.
 * @param {number | null} after
 * @param {string} text
 */
function lineElement(kind, before, after, text) {
  return h("div", { class: `diff-line ${kind}` }, h("i", {}, before), h("i", {}, after), h("span", {}, text));
}

/** @param {string} patch */
function patchElement(patch) {
  const lines = patch.replace(/\n$/, "").split("\n");
  const elements = [];
  let isInHunk = false;
  let before = 0;
  let after = 0;
  for (const line of lines.slice(0, MAX_LINES)) {
    const hunk = HUNK.exec(line);
    if (hunk) {
      isInHunk = true;
      before = Number(hunk[1]);
      after = Number(hunk[2]);
    }
    if (!isInHunk && PREAMBLE.test(line)) continue;
    if (hunk || !isInHunk || line.startsWith("\\")) elements.push(lineElement("remark", null, null, line));
    else if (line.startsWith("+")) elements.push(lineElement("added", null, after++, line));
    else if (line.startsWith("-")) elements.push(lineElement("removed", before++, null, line));
    else elements.push(lineElement("", before++, after++, line));
  }
  if (lines.length > MAX_LINES) {
    elements.push(lineElement("remark", null, null, `${number(lines.length - MAX_LINES)} more lines are not shown.`));
  }
  return h("div", { class: "diff" }, elements);
}

/** @param {{ insertions: number, deletions: number }} counts */
function countsElement({ insertions, deletions }) {
  const added = h("span", { class: "added" }, `+${number(insertions)}`);
  return h("span", { class: "diff-counts" }, added, h("span", { class: "removed" }, `−${number(deletions)}`));
}

/**
 * @param {ChangedFile} file
 * @param {number} index
 */
function fileElement(file, index) {
  const summary = h("summary", {}, h("code", {}, file.path), !file.binary && countsElement(file));
  const element = h("details", { class: "card changed-file", open: index < FILES_OPEN_AT_FIRST }, summary);
  const missing = h("p", { class: "footnote" }, file.binary ? "A binary file." : "Too large to show here.");
  // A patch gets its elements only once it is opened.
  element.addEventListener("toggle", () => element.append(file.patch === null ? missing : patchElement(file.patch)), {
    once: true,
  });
  return element;
}

/**
 * @param {Sandbox} sandbox
 * @param {{ files: ChangedFile[], truncated: boolean }} diff
 */
function diffElement(sandbox, { files, truncated }) {
  if (files.length === 0 && !truncated) {
    return emptyState({
      icon: "check",
      title: "No changes",
      text: "The sandbox's copy is the same as the host's directory.",
    });
  }
  const apply = h("code", {}, `sandboxd apply ${sandbox.sandboxID}`);
  return [
    h(
      "p",
      { class: "muted" },
      `${plural(files.length, "file")} changed. To write the changes to the host, run `,
      apply,
    ),
    truncated && notice("info", ["More has changed than is shown. ", h("code", {}, "sandboxd diff"), " has it all."]),
    files.map(fileElement),
  ];
}

/** @param {TabView} view */
export function changesTab({ sandbox, signal }) {
  const mounts = sandbox.mounts.filter((mount) => mount.mode === "cow");
  if (mounts.length === 0) {
    return emptyState({
      icon: "diff",
      title: "No copy-on-write mount",
      text: "Mount a directory with cow. The sandbox then changes only its own copy, and you review the changes here.",
      command: "sandboxd create -v .:/work:cow",
    });
  }
  return mounts.map(({ path, source }) => {
    const diff = live({
      signal,
      load: () => callSandbox(sandbox, "GET", "/diff", { signal, query: { path } }),
      render: (changes) => diffElement(sandbox, changes),
    });
    const title = h("h2", {}, h("code", {}, path), h("small", {}, `A copy of ${source}`));
    const refresh = button({ label: "Refresh", subject: path, icon: "refresh", run: diff.refresh });
    return h("section", { class: "stack" }, h("div", { class: "toolbar" }, title, refresh), diff.element);
  });
}
