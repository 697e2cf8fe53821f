// The tenant's templates, and the dialog that builds one.

import { call, listAll } from "../api/client.js";
import { route } from "../api/http.js";
import { button } from "../ui/controls.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { choiceField, linesField, linesOf, textField } from "../ui/fields.js";
import { machineSize, number } from "../ui/format.js";
import { goTo, linkTo } from "../ui/links.js";
import { tenantBadge } from "../ui/page.js";
import { relativeTime } from "../ui/time.js";
import { removeButton, showCollection } from "./collection.js";
import { openCreateSandbox } from "./create-sandbox.js";

/** @import { Template } from "../api/types.js" */
/** @import { View } from "../router.js" */

/** @param {Record<string, string>} values */
async function build(values) {
  const { templateID, buildID } = await call("POST", "/v3/templates", { json: { name: values.name.trim() } });
  const source = values.source.trim();
  const json = {
    ...(values.kind === "image" ? { fromImage: source } : { fromTemplate: source }),
    steps: linesOf(values.commands).map((command) => ({ type: "RUN", args: [command, "root"] })),
  };
  await call("POST", route`/v2/templates/${templateID}/builds/${buildID}`, { json });
  goTo(["templates", templateID, buildID]);
}

function openBuildDialog() {
  openDialog({
    title: "Build a template",
    fields: [
      textField("Name", { name: "name", required: true }),
      choiceField("Start from", "kind", { template: "A template", image: "A container image" }, { half: true }),
      textField("Source", { name: "source", value: "base", required: true }, { half: true }),
      linesField("Commands", { name: "commands", rows: 5 }, { hint: "Each line is one step, and runs as root." }),
    ],
    submit: "Build",
    run: build,
  });
}

/** @param {View} view */
export function templatesScreen(view) {
  showCollection(view, {
    title: "Templates",
    text: "What sandboxes start from, besides the built-in templates.",
    badge: tenantBadge(),
    add: { label: "Build a template", run: openBuildDialog },
    load: () => /** @type {Promise<Template[]>} */ (listAll("/v2/templates", { signal: view.signal })),
    columns: (refresh) => ({
      Template: ({ templateID }) => h("a", { class: "strong", href: linkTo(["templates", templateID]) }, templateID),
      Size: machineSize,
      "Tagged builds": (template) => number(template.buildCount),
      Built: (template) => relativeTime(template.createdAt),
      Actions: ({ templateID }) => [
        button({
          label: "Start from",
          subject: templateID,
          icon: "play",
          style: "small",
          run: () => openCreateSandbox(templateID),
        }),
        removeButton({
          name: templateID,
          text: "All of this template's builds and tags are removed.",
          remove: () => call("DELETE", route`/templates/${templateID}`),
          refresh,
        }),
      ],
    }),
    empty: {
      icon: "layers",
      title: "No templates of your own",
      text: "A template has your tools installed already. Build one here, or from a Dockerfile in a shell.",
      command: "sandboxd build -t tools .",
    },
  });
}
