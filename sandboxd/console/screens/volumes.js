// The tenant's volumes, and the files in one.

import { call } from "../api/client.js";
import { volumeFiles } from "../api/files.js";
import { route } from "../api/http.js";
import { openDialog } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { textField } from "../ui/fields.js";
import { fileBrowser } from "../ui/file-browser.js";
import { linkTo } from "../ui/links.js";
import { pageHeader, tenantBadge } from "../ui/page.js";
import { relativeTime } from "../ui/time.js";
import { removeButton, showCollection } from "./collection.js";

/** @import { Volume } from "../api/types.js" */
/** @import { View } from "../router.js" */

/** @param {() => Promise<void>} refresh */
function openCreateVolume(refresh) {
  openDialog({
    title: "New volume",
    fields: textField(
      "Name",
      { name: "name", required: true },
      { hint: "Letters, digits, dashes, underscores and dots." },
    ),
    submit: "Create",
    run: ({ name }) => call("POST", "/volumes", { json: { name } }).then(refresh),
  });
}

/** @param {View} view */
export function volumesScreen(view) {
  showCollection(view, {
    title: "Volumes",
    text: "Directories that outlast sandboxes, and that several can mount.",
    badge: tenantBadge(),
    add: { label: "New volume", run: openCreateVolume },
    load: () => /** @type {Promise<Volume[]>} */ (call("GET", "/volumes", { signal: view.signal })),
    columns: (refresh) => ({
      Volume: ({ volumeID, name }) => h("a", { class: "strong", href: linkTo(["volumes", volumeID]) }, name),
      ID: ({ volumeID }) => h("code", { class: "muted" }, volumeID),
      Created: (volume) => relativeTime(volume.createdAt),
      Actions: ({ volumeID, name }) =>
        removeButton({
          name,
          text: "Every file in this volume is destroyed.",
          remove: () => call("DELETE", route`/volumes/${volumeID}`),
          refresh,
        }),
    }),
    empty: {
      icon: "disk",
      title: "No volumes",
      text: "Create one here. Mounting a new name also creates a volume.",
      command: "sandboxd create -v cache:/cache",
    },
  });
}

/** @param {View} view */
export async function volumeScreen({ root, signal, place }) {
  /** @type {Volume} */
  const volume = await call("GET", route`/volumes/${place.id}`, { signal });
  const browser = fileBrowser({
    store: volumeFiles(volume),
    path: place.query.get("path") ?? "/",
    file: place.query.get("file"),
    link: (query) => linkTo(["volumes", place.id], query),
    signal,
  });
  fill(root, pageHeader({ title: volume.name, section: "volumes", badge: tenantBadge() }), browser);
}
