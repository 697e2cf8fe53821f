// The tenant's snapshots, which outlast their sandboxes.

import { call, listAll } from "../api/client.js";
import { route } from "../api/http.js";
import { button } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import { linkTo } from "../ui/links.js";
import { tenantBadge } from "../ui/page.js";
import { relativeTime } from "../ui/time.js";
import { removeButton, showCollection } from "./collection.js";
import { openCreateSandbox } from "./create-sandbox.js";

/** @import { Snapshot } from "../api/types.js" */
/** @import { View } from "../router.js" */

/**
 * A snapshot's name without its tenant and the default tag.
 * @param {string} name
 */
export function shortName(name) {
  return name.replace(/^[^/]*\//, "").replace(/:default$/, "");
}

/** @param {Snapshot} snapshot */
function nameOf(snapshot) {
  return shortName(snapshot.names[0] ?? snapshot.snapshotID);
}

/** @param {View} view */
export function snapshotsScreen(view) {
  showCollection(view, {
    title: "Snapshots",
    text: "Saved memory and disk, to start new sandboxes from or to roll back to.",
    badge: tenantBadge(),
    load: () => /** @type {Promise<Snapshot[]>} */ (listAll("/snapshots", { signal: view.signal })),
    columns: (refresh) => ({
      Snapshot: (snapshot) => h("strong", {}, nameOf(snapshot)),
      "Taken of": ({ sandboxID }) =>
        h("a", { class: "mono", href: linkTo(["sandboxes", sandboxID, "tree"]) }, sandboxID),
      Taken: (snapshot) => relativeTime(snapshot.createdAt),
      Actions: (snapshot) => [
        button({
          label: "Start from",
          subject: nameOf(snapshot),
          icon: "play",
          style: "small",
          run: () => openCreateSandbox(snapshot.snapshotID),
        }),
        removeButton({
          name: nameOf(snapshot),
          text: "No sandbox can start from this snapshot, or roll back to it, afterwards.",
          remove: () => call("DELETE", route`/templates/${snapshot.snapshotID}`),
          refresh,
        }),
      ],
    }),
    empty: { icon: "camera", title: "No snapshots", text: "Open a sandbox, and take a snapshot in its Tree tab." },
  });
}
