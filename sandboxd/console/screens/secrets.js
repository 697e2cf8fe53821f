// The tenant's secrets. A value can be set, and no route returns it.

import { call, listAll } from "../api/client.js";
import { route } from "../api/http.js";
import { button } from "../ui/controls.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { textField } from "../ui/fields.js";
import { tenantBadge } from "../ui/page.js";
import { relativeTime } from "../ui/time.js";
import { toast } from "../ui/toast.js";
import { removeButton, showCollection } from "./collection.js";

/** @import { Secret } from "../api/types.js" */
/** @import { View } from "../router.js" */
/** @import { Refresh } from "./collection.js" */

function valueField() {
  const attributes = { type: "password", name: "value", required: true, autocomplete: "off" };
  return textField("Value", attributes, { hint: "It is never shown again." });
}

/** @param {Refresh} refresh */
function openCreateSecret(refresh) {
  openDialog({
    title: "New secret",
    fields: [textField("Name", { name: "name", required: true, placeholder: "API_TOKEN" }), valueField()],
    submit: "Store",
    run: ({ name, value }) => call("POST", "/secrets", { json: { name, value } }).then(refresh),
  });
}

/**
 * @param {Secret} secret
 * @param {Refresh} refresh
 */
function openReplaceValue({ secretID, name }, refresh) {
  openDialog({
    title: `Replace the value of ${name}`,
    text: "The old value cannot be brought back.",
    fields: valueField(),
    submit: "Replace",
    async run({ value }) {
      await call("POST", route`/secrets/${secretID}`, { json: { value } });
      toast(`Replaced the value of ${name}`);
      await refresh();
    },
  });
}

/** @param {View} view */
export function secretsScreen(view) {
  showCollection(view, {
    title: "Secrets",
    text: "A sandbox holds only a placeholder. The gateway puts in the value, for the hosts that you name.",
    badge: tenantBadge(),
    add: { label: "New secret", run: openCreateSecret },
    load: () => /** @type {Promise<Secret[]>} */ (listAll("/secrets", { signal: view.signal })),
    columns: (refresh) => ({
      Secret: (secret) => h("strong", {}, secret.name),
      "In a header rule": (secret) => h("code", { class: "muted" }, secret.placeholder),
      Version: (secret) => secret.currentVersion,
      Set: (secret) => relativeTime(secret.updatedAt),
      Actions: (secret) => [
        button({
          label: "Replace",
          subject: secret.name,
          style: "small",
          run: () => openReplaceValue(secret, refresh),
        }),
        removeButton({
          name: secret.name,
          text: "The value cannot be brought back.",
          remove: () => call("DELETE", route`/secrets/${secret.secretID}`),
          refresh,
        }),
      ],
    }),
    empty: {
      icon: "lock",
      title: "No secrets",
      text: "Store a token here, so that agents can use it and never see it.",
    },
  });
}
