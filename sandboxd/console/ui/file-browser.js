// Browses the files of a sandbox or a volume. The query's `path` names a directory, and its `file` a file in that.

import { messageOf } from "../api/http.js";
import { button, whileBusy } from "./controls.js";
import { openDialog } from "./dialog.js";
import { fill, h } from "./dom.js";
import { textField } from "./fields.js";
import { download, filePreview } from "./file-viewer.js";
import { bytes, plural } from "./format.js";
import { icon } from "./icons.js";
import { live } from "./live.js";
import { emptyState, loading, notice } from "./states.js";
import { table } from "./table.js";
import { relativeTime } from "./time.js";
import { toast } from "./toast.js";

/** @import { FileEntry, FileStore } from "../api/files.js" */
/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} Browser
 * @property {FileStore} store
 * @property {string} path An absolute directory.
 * @property {string | null} file
 * @property {(query: { path: string, file?: string }) => string} link
 * @property {AbortSignal} signal
 * @property {Child} [tools]
 */

/**
 * @param {string} directory
 * @param {string} name
 */
function join(directory, name) {
  return `${directory.replace(/\/$/, "")}/${name}`;
}

/**
 * @param {Browser} browser
 * @param {Child[]} actions
 */
function toolbar({ path, file, link, tools }, ...actions) {
  const names = path.split("/").filter(Boolean);
  const crumbs = names.map((name, index) => {
    return h("a", { href: link({ path: `/${names.slice(0, index + 1).join("/")}` }) }, name);
  });
  const top = h("a", { href: link({ path: "/" }), "aria-label": "Top directory" }, icon("disk"));
  const trail = h("nav", { class: "crumbs", "aria-label": "Path" }, top, crumbs, file && h("span", {}, file));
  return h("div", { class: "toolbar" }, trail, h("div", { class: "actions" }, tools, actions));
}

/**
 * @param {Browser} browser
 * @param {string} file
 */
function fileView(browser, file) {
  const { store, signal } = browser;
  const path = join(browser.path, file);
  const content = h("div", { class: "stack" }, loading());
  filePreview(store, path, signal).then(
    (preview) => fill(content, preview),
    (error) => fill(content, notice("error", messageOf(error))),
  );
  return [toolbar(browser, button({ label: "Download", icon: "download", run: () => download(store, path) })), content];
}

/**
 * @param {Browser} browser
 * @param {() => Promise<void>} refresh
 */
function uploadButton({ store, path }, refresh) {
  const picker = h("input", { type: "file", multiple: true, hidden: true });
  const element = button({ label: "Upload", icon: "upload", run: () => picker.click() });

  /** @param {File[]} files */
  async function write(files) {
    try {
      for (const file of files) await store.write(join(path, file.name), file);
      toast(`Uploaded ${plural(files.length, "file")}`);
    } finally {
      await refresh();
    }
  }

  async function upload() {
    const files = [...(picker.files ?? [])];
    picker.value = "";
    const existing = new Set((await store.list(path)).map((entry) => entry.name));
    const replaced = files.map((file) => file.name).filter((name) => existing.has(name));
    if (replaced.length === 0) return write(files);
    openDialog({
      title: `Replace ${plural(replaced.length, "file")}?`,
      text: `This directory already has ${replaced.join(", ")}.`,
      submit: "Replace",
      risk: "danger",
      run: () => write(files),
    });
  }

  picker.addEventListener("change", () =>
    whileBusy(element, upload).catch((error) => toast(messageOf(error), "error")),
  );
  return [element, picker];
}

/**
 * @param {Browser} browser
 * @param {FileEntry[]} entries
 * @param {() => Promise<void>} refresh
 */
function listing({ store, path, link }, entries, refresh) {
  if (entries.length === 0) {
    return emptyState({ icon: "folder", title: "This directory is empty", text: "Upload a file to put it here." });
  }

  /** @param {FileEntry} entry */
  function nameCell({ name, isDirectory, target }) {
    const href = link(isDirectory ? { path: join(path, name) } : { path, file: name });
    return [
      h("a", { class: "file-name", href }, icon(isDirectory ? "folder" : "file"), h("span", {}, name)),
      target && h("span", { class: "muted" }, ` → ${target}`),
    ];
  }

  /** @param {FileEntry} entry */
  function actionsCell({ name, isDirectory }) {
    const fullPath = join(path, name);
    const remove = () =>
      openDialog({
        title: `Delete ${name}?`,
        text: `This deletes ${fullPath}${isDirectory ? " and all that is in it" : ""}.`,
        submit: "Delete",
        risk: "danger",
        run: () => store.remove(fullPath).then(refresh),
      });
    const common = { subject: name, style: "quiet small icon-only" };
    return [
      !isDirectory && button({ ...common, label: "Download", icon: "download", run: () => download(store, fullPath) }),
      button({ ...common, label: "Delete", icon: "trash", run: remove }),
    ];
  }

  const sorted = entries.toSorted(
    (a, b) => Number(b.isDirectory) - Number(a.isDirectory) || a.name.localeCompare(b.name),
  );
  const files = table("Files", sorted, {
    Name: nameCell,
    Size: (entry) => !entry.isDirectory && bytes(entry.size),
    Modified: (entry) => relativeTime(entry.modified),
    Actions: actionsCell,
  });
  return h("div", { class: "card files" }, files);
}

/** @param {Browser} browser */
function directoryView(browser) {
  const { store, path, signal } = browser;
  const list = live({
    signal,
    load: () => store.list(path, signal),
    render: (entries) => listing(browser, entries, refresh),
  });
  /** @type {() => Promise<void>} */
  const refresh = list.refresh;
  const makeDirectory = () =>
    openDialog({
      title: "New directory",
      fields: textField("Name", { name: "name", required: true }),
      submit: "Create",
      run: ({ name }) => store.makeDirectory(join(path, name)).then(refresh),
    });
  const actions = [
    button({ label: "Refresh", icon: "refresh", style: "icon-only", run: refresh }),
    button({ label: "New directory", icon: "plus", run: makeDirectory }),
    uploadButton(browser, refresh),
  ];
  return [toolbar(browser, actions), list.element];
}

/** @param {Browser} browser */
export function fileBrowser(browser) {
  return browser.file ? fileView(browser, browser.file) : directoryView(browser);
}
