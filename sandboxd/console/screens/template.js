// One template: its builds, and the log of one of them. The URL's tab is that build's id.

import { call, listAll } from "../api/client.js";
import { messageOf, route } from "../api/http.js";
import { rest } from "../api/polling.js";
import { badge, button, statusBadge } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { machineSize } from "../ui/format.js";
import { linkTo } from "../ui/links.js";
import { live } from "../ui/live.js";
import { card, pageHeader, tenantBadge } from "../ui/page.js";
import { problemSlot } from "../ui/states.js";
import { table } from "../ui/table.js";
import { relativeTime } from "../ui/time.js";
import { openCreateSandbox } from "./create-sandbox.js";

/** @import { Build } from "../api/types.js" */
/** @import { View } from "../router.js" */

const POLL_MS = 1000;
// Installers colour their output.
const COLOUR_CODE = /\p{Cc}\[[\d;]*[A-Za-z]/gu;

/**
 * Adds each new line of the log to `output`. Returns why the build failed, if it did.
 * @param {string} path
 * @param {HTMLElement} output
 * @param {HTMLElement} status
 * @param {AbortSignal} signal
 */
async function followLog(path, output, status, signal) {
  let logsOffset = 0;
  for (;;) {
    /** @type {{ status: string, logs: string[], reason?: { message: string } }} */
    const progress = await call("GET", path, { signal, query: { logsOffset } });
    const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
    output.append(...progress.logs.map((line) => h("div", {}, line.replace(COLOUR_CODE, "") || " ")));
    if (isAtEnd) output.scrollTop = output.scrollHeight;
    fill(status, statusBadge(progress.status));
    logsOffset += progress.logs.length;

    const hasEnded = progress.status === "ready" || progress.status === "error";
    if (!hasEnded) await rest(POLL_MS, signal);
    else if (progress.logs.length === 0) return progress.reason?.message ?? "";
  }
}

/**
 * @param {string} template
 * @param {string} build
 * @param {AbortSignal} signal
 */
function buildLog(template, build, signal) {
  const status = h("span");
  const problem = problemSlot();
  const output = h("pre", { class: "code log", tabindex: 0, role: "log", "aria-label": "Log" });
  followLog(route`/templates/${template}/builds/${build}/status`, output, status, signal).then(
    (failure) => {
      problem.show(failure);
      if (!output.hasChildNodes()) fill(output, "This build has no log. The daemon keeps logs until it restarts.");
    },
    (error) => problem.show(messageOf(error)),
  );
  return [problem.element, card("Build log", [h("code", { class: "muted" }, build), status], output)];
}

/** @param {View} view */
export function templateScreen({ root, signal, place }) {
  const name = place.id;
  const log = h("div", { class: "stack slot" });

  /** @param {Build[]} builds */
  function render(builds) {
    const chosen = place.tab || builds[0]?.buildID;
    if (chosen && !log.hasChildNodes()) fill(log, buildLog(name, chosen, signal));
    const rows = table("Builds", builds, {
      Build: ({ buildID }) => {
        const href = linkTo(["templates", name, buildID]);
        return h("a", { class: "mono", href, "aria-current": buildID === chosen && "true" }, buildID);
      },
      State: (build) => statusBadge(build.status),
      Tags: (build) => build.tags?.map((tag) => [badge(tag), " "]),
      Size: machineSize,
      Started: (build) => relativeTime(build.createdAt),
    });
    return h("div", { class: "card" }, rows);
  }

  const builds = live({
    signal,
    seconds: 3,
    load: () => listAll(route`/templates/${name}/builds`, { signal }),
    render,
  });
  const actions = button({ label: "New sandbox", icon: "plus", style: "primary", run: () => openCreateSandbox(name) });
  root.append(pageHeader({ title: name, section: "templates", badge: tenantBadge(), actions }), builds.element, log);
}
