// The dialog that creates a sandbox.

import { call } from "../api/client.js";
import { currentTenant, identity } from "../api/session.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { choiceField, linesField, linesOf, numberField, optionalNumber, textField } from "../ui/fields.js";
import { goTo } from "../ui/links.js";

/** @import { Template } from "../api/types.js" */

const BUILT_IN = ["base", "code-interpreter-v1", "docker"];
const HALF = { half: true };

/** @param {string} tenant */
function templateSuggestions(tenant) {
  const list = h(
    "datalist",
    { id: "templates" },
    BUILT_IN.map((value) => h("option", { value })),
  );
  call("GET", "/templates", { tenant }).then(
    (/** @type {Template[]} */ templates) =>
      list.append(...templates.map(({ templateID }) => h("option", { value: templateID }))),
    // Any name can still be typed.
    () => {},
  );
  return list;
}

/** @param {Record<string, string>} values */
function requestOf(values) {
  const allow = linesOf(values.allow);
  const source = values.source.trim();
  return {
    ...(values.kind === "image" ? { image: source } : { templateID: source }),
    name: values.name.trim() || undefined,
    timeout: Number(values.minutes) * 60,
    autoPause: values.onTimeout === "suspend",
    cpuCount: optionalNumber(values.cpus),
    memoryMB: optionalNumber(values.memory),
    keepCheckpoints: optionalNumber(values.keepCheckpoints),
    checkpointSeconds: optionalNumber(values.checkpointSeconds),
    network: allow.length > 0 ? { policy: { allow } } : undefined,
  };
}

/**
 * @param {string} [source] A template, a snapshot or a checkpoint.
 * @param {string} [tenant]
 */
export function openCreateSandbox(source = "base", tenant = currentTenant()) {
  const moreFields = h(
    "div",
    { class: "fields" },
    numberField("vCPUs", { name: "cpus", placeholder: "Default" }, HALF),
    numberField("Memory in MiB", { name: "memory", placeholder: "Default" }, HALF),
    numberField("Seconds between checkpoints", { name: "checkpointSeconds", placeholder: "None" }, HALF),
    numberField("Checkpoints to keep", { name: "keepCheckpoints", min: 0, placeholder: "Only the last" }, HALF),
    linesField(
      "Allowed hosts",
      { name: "allow", placeholder: "*.example.com" },
      { hint: "One rule a line. With none, the operator's default applies." },
    ),
  );
  openDialog({
    title: "New sandbox",
    text: tenant !== identity().tenant && `For the tenant ${tenant}.`,
    fields: [
      textField("Name", { name: "name", placeholder: "Optional" }),
      choiceField("Start from", "kind", { template: "A template or snapshot", image: "A container image" }, HALF),
      textField("Source", { name: "source", value: source, list: "templates", required: true }, HALF),
      numberField("Timeout in minutes", { name: "minutes", value: 60, required: true }, HALF),
      choiceField("At the timeout", "onTimeout", { kill: "Kill", suspend: "Suspend" }, HALF),
      h("details", {}, h("summary", {}, "Size, checkpoints and network"), moreFields),
      templateSuggestions(tenant),
    ],
    submit: "Create",
    async run(values) {
      const { sandboxID } = await call("POST", "/sandboxes", { tenant, json: requestOf(values) });
      goTo(["sandboxes", sandboxID]);
    },
  });
}
