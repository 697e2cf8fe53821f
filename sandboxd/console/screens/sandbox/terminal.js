// A shell in the sandbox, over a WebSocket. The shell ends when the socket closes.

import { route } from "../../api/http.js";
import { token } from "../../api/session.js";
import { button, checkbox } from "../../ui/controls.js";
import { fill, h } from "../../ui/dom.js";
import { Terminal } from "../../ui/terminal.js";

/** @import { Sandbox } from "../../api/types.js" */
/** @import { TabView } from "./page.js" */

const PROTOCOL = "sandboxd.terminal.v1";

/**
 * @param {Sandbox} sandbox
 * @param {{ cols: number, rows: number }} size
 * @param {boolean} asRoot
 */
function openSocket({ sandboxID, tenant }, { cols, rows }, asRoot) {
  const url = new URL(route`/sandboxes/${sandboxID}/terminal`, location.origin);
  url.protocol = location.protocol === "https:" ? "wss:" : "ws:";
  url.search = String(new URLSearchParams({ cols: String(cols), rows: String(rows), tenant }));
  if (asRoot) url.searchParams.set("user", "root");
  // A WebSocket takes no headers, and a token in the URL would end up in logs.
  return new WebSocket(url, [PROTOCOL, `sandboxd.bearer.${token()}`]);
}

/** @param {TabView} view */
export function terminalTab({ sandbox, signal }) {
  /** @type {WebSocket | null} */
  let socket = null;
  let asRoot = false;
  const status = h("span", { class: "muted", role: "status" });
  const terminal = new Terminal((message) => {
    if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
  }, signal);

  function connect() {
    if (signal.aborted) return;
    socket?.close();
    const own = openSocket(sandbox, terminal.size() ?? { cols: 80, rows: 24 }, asRoot);
    socket = own;
    let ending = "The connection to the daemon ended.";
    fill(status, "Connecting…");
    terminal.draw({ rows: 0, lines: [] });
    terminal.focus();

    own.addEventListener("open", () => {
      fill(status, "Connected. Shift+Tab leaves the terminal.");
      terminal.sendSize();
    });
    own.addEventListener("message", (event) => {
      const message = JSON.parse(event.data);
      if (message.type === "screen") terminal.draw(message);
      else if (message.type === "exit") ending = `The shell ended: ${message.message}`;
      else if (message.type === "error") ending = message.message;
    });
    own.addEventListener("close", () => {
      if (own === socket) fill(status, ending);
    });
  }

  signal.addEventListener("abort", () => socket?.close());
  // By then the terminal is in the page, and has a size.
  queueMicrotask(connect);
  const actions = h(
    "div",
    { class: "actions" },
    checkbox("As root", false, (checked) => {
      asRoot = checked;
      connect();
    }),
    button({ label: "New shell", icon: "refresh", run: connect }),
  );
  return [h("div", { class: "toolbar" }, status, actions), terminal.element];
}
