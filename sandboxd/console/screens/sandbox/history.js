// What a sandbox did, beside its settings.

import { route } from "../../api/http.js";
import { badge } from "../../ui/controls.js";
import { h } from "../../ui/dom.js";
import { duration, mebibytes } from "../../ui/format.js";
import { card } from "../../ui/page.js";
import { relativeTime } from "../../ui/time.js";
import { timeline } from "../../ui/timeline.js";

/** @import { Sandbox } from "../../api/types.js" */
/** @import { Child } from "../../ui/dom.js" */
/** @import { TabView } from "./page.js" */

/** @param {Sandbox} sandbox */
function details(sandbox) {
  const { mounts, checkpointSeconds, keepCheckpoints } = sandbox;
  const labels = Object.entries(sandbox.metadata).map(([key, value]) => h("div", {}, h("code", {}, `${key}=${value}`)));
  /** @type {Record<string, Child>} */
  const facts = {
    Template: sandbox.templateID,
    Created: relativeTime(sandbox.startedAt),
    Disk: sandbox.diskSizeMB > 0 && mebibytes(sandbox.diskSizeMB),
    User: sandbox.user,
    Directory: sandbox.workdir,
    Node: sandbox.node,
    Checkpoints: checkpointSeconds && `Every ${duration(checkpointSeconds * 1000)}`,
    Keeps: keepCheckpoints && `${keepCheckpoints} checkpoints`,
    Mounts:
      mounts.length > 0 &&
      mounts.map(({ source, path, mode }) =>
        h("div", {}, h("code", {}, path), " ", badge(mode), h("small", {}, source)),
      ),
    Labels: labels.length > 0 && labels,
  };
  const rows = Object.entries(facts).map(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : null));
  return card("Details", null, h("dl", { class: "details" }, rows));
}

/** @param {TabView} view */
export function historyTab({ sandbox, signal }) {
  const { sandboxID, tenant } = sandbox;
  const path = route`/sandboxes/${sandboxID}/history`;
  const history = timeline({ path, tenant, namesSandboxes: false, command: `sandboxd logs ${sandboxID}` }, signal);
  return h("div", { class: "with-aside" }, history, details(sandbox));
}
