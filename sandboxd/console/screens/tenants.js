// Each tenant's usage beside its quotas, for administrators.

import { call } from "../api/client.js";
import { route } from "../api/http.js";
import { button, meter } from "../ui/controls.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { numberField, optionalNumber } from "../ui/fields.js";
import { mebibytes, number } from "../ui/format.js";
import { toast } from "../ui/toast.js";
import { showCollection } from "./collection.js";

/** @import { Tenant } from "../api/types.js" */
/** @import { View } from "../router.js" */

const QUOTAS = [
  { name: "sandboxes", heading: "Sandboxes", describe: number },
  { name: "cpus", heading: "vCPUs", describe: number },
  { name: "memoryMB", heading: "Memory", describe: mebibytes },
  { name: "storageMB", heading: "Storage", describe: mebibytes },
  { name: "snapshots", heading: "Snapshots", describe: number },
  { name: "secrets", heading: "Secrets", describe: number },
];

/**
 * @param {Tenant} tenant
 * @param {() => Promise<void>} refresh
 */
function openQuotas(tenant, refresh) {
  const fields = QUOTAS.map(({ name, heading }) => {
    const label = name.endsWith("MB") ? `${heading} in MiB` : heading;
    const placeholder = name === "storageMB" ? "No limit" : "Default";
    return numberField(label, { name, min: 0, value: tenant.quotas[name], placeholder }, { half: true });
  });
  const rate = numberField("Calls a second for each key", {
    name: "rate",
    value: tenant.quotas.rate,
    placeholder: "No limit",
  });
  openDialog({
    title: `Quotas of ${tenant.name}`,
    text: "The most that the tenant may have at once.",
    fields: [fields, rate],
    submit: "Save",
    async run(values) {
      const json = Object.fromEntries(Object.entries(values).map(([name, value]) => [name, optionalNumber(value)]));
      await call("PUT", route`/tenants/${tenant.name}/quotas`, { json });
      toast(`Saved the quotas of ${tenant.name}`);
      await refresh();
    },
  });
}

/** @param {View} view */
export function tenantsScreen(view) {
  const meters = QUOTAS.map(({ name, heading, describe }) => [
    heading,
    (/** @type {Tenant} */ { usage, quotas }) => meter(usage[name] ?? 0, quotas[name], describe),
  ]);
  showCollection(view, {
    title: "Tenants",
    text: "What each tenant uses, and its quotas. To add a tenant, make a key for it.",
    load: () => /** @type {Promise<Tenant[]>} */ (call("GET", "/tenants", { signal: view.signal })),
    columns: (refresh) => ({
      Tenant: (/** @type {Tenant} */ tenant) => h("strong", {}, tenant.name),
      ...Object.fromEntries(meters),
      Actions: (/** @type {Tenant} */ tenant) =>
        button({
          label: "Quotas",
          subject: `of ${tenant.name}`,
          style: "small",
          run: () => openQuotas(tenant, refresh),
        }),
    }),
    empty: { icon: "people", title: "No tenants", text: "Make a key, and name its tenant." },
  });
}
