// The ports that a sandbox listens on or publishes.

import { callSandbox } from "../../api/client.js";
import { badge } from "../../ui/controls.js";
import { h } from "../../ui/dom.js";
import { icon } from "../../ui/icons.js";
import { live } from "../../ui/live.js";
import { emptyState } from "../../ui/states.js";
import { table } from "../../ui/table.js";

/** @import { Port, Sandbox } from "../../api/types.js" */
/** @import { TabView } from "./page.js" */

/**
 * @param {Sandbox} sandbox
 * @param {Port} port
 */
function addressCell(sandbox, { url }) {
  if (!url || !/^https?:\/\//.test(url)) {
    return h("span", { class: "muted" }, "None: reach the console by a name, or give the daemon --port-domain");
  }
  if (sandbox.trafficAccessToken) {
    return [
      h("code", {}, url),
      h("small", {}, "It needs the header E2B-Traffic-Access-Token, so a browser cannot open it."),
    ];
  }
  // The page is the guest's. It gets neither a handle on this window nor this page's address.
  return h("a", { class: "external", href: url, target: "_blank", rel: "noopener noreferrer" }, url, icon("external"));
}

/** @param {TabView} view */
export function portsTab({ sandbox, signal }) {
  /** @param {Port[]} ports */
  function render(ports) {
    if (ports.length === 0) {
      const isRunning = sandbox.status === "running";
      return emptyState({
        icon: "plug",
        title: "No ports",
        text: isRunning
          ? "Start a server in the sandbox, and its address appears here."
          : "Resume the sandbox to see its servers.",
        command: isRunning ? "python3 -m http.server 8000" : undefined,
      });
    }
    const rows = table("Ports", ports, {
      Port: ({ port }) => h("strong", {}, port),
      State: ({ listening, loopbackOnly }) =>
        listening ? badge(loopbackOnly ? "Listening on loopback" : "Listening", "good") : badge("Not listening"),
      Address: (port) => addressCell(sandbox, port),
      "On the host": ({ published }) => published.map((address) => h("div", {}, h("code", {}, address))),
    });
    return h("div", { class: "card" }, rows);
  }
  return live({ signal, seconds: 5, load: () => callSandbox(sandbox, "GET", "/ports", { signal }), render }).element;
}
