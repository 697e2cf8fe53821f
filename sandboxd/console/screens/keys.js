// API keys, for administrators.

import { call, listAll } from "../api/client.js";
import { route } from "../api/http.js";
import { currentTenant, identity } from "../api/session.js";
import { badge, copyButton } from "../ui/controls.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { choiceField, textField } from "../ui/fields.js";
import { relativeTime } from "../ui/time.js";
import { removeButton, showCollection } from "./collection.js";

/** @import { Key } from "../api/types.js" */
/** @import { View } from "../router.js" */

/** @param {Key} created */
function showNewKey({ key = "", tenant }) {
  openDialog({
    title: `The new key of ${tenant}`,
    text: "Copy it now. It is never shown again.",
    fields: h("div", { class: "new-key" }, h("code", {}, key), copyButton(key, "the key")),
    submit: "Done",
  });
}

/** @param {() => Promise<void>} refresh */
function openCreateKey(refresh) {
  openDialog({
    title: "New key",
    fields: [
      textField(
        "Tenant",
        { name: "tenant", value: currentTenant(), required: true },
        { hint: "A new name makes a new tenant." },
      ),
      choiceField("Role", "role", {
        tenant: "Tenant: its own sandboxes",
        admin: "Administrator: all tenants, and the host",
      }),
    ],
    submit: "Create",
    async run({ tenant, role }) {
      const created = await call("POST", "/keys", { json: { tenant: tenant.trim(), admin: role === "admin" } });
      await refresh();
      showNewKey(created);
    },
  });
}

/** @param {View} view */
export function keysScreen(view) {
  const ownKey = identity().keyID;
  showCollection(view, {
    title: "Keys",
    text: "Each API key acts for one tenant.",
    add: { label: "New key", run: openCreateKey },
    load: () => /** @type {Promise<Key[]>} */ (listAll("/keys", { signal: view.signal })),
    columns: (refresh) => ({
      Key: ({ keyID }) => [h("code", {}, keyID), " ", keyID === ownKey && badge("This session", "info")],
      Tenant: (key) => key.tenant,
      Role: (key) => (key.admin ? "Administrator" : "Tenant"),
      Created: (key) => relativeTime(key.createdAt),
      Actions: ({ keyID, tenant }) =>
        removeButton({
          verb: "Revoke",
          name: keyID,
          text: `Programs of ${tenant} that use this key stop working${keyID === ownKey ? ", and you are signed out" : ""}.`,
          remove: () => call("DELETE", route`/keys/${keyID}`),
          refresh,
        }),
    }),
    empty: { icon: "key", title: "No stored keys", text: "Make a key for each team or program." },
  });
}
