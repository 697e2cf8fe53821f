// A cluster's nodes, for administrators.

import { call } from "../api/client.js";
import { route } from "../api/http.js";
import { identity } from "../api/session.js";
import { button, meter, statusBadge } from "../ui/controls.js";
import { openDialog } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { mebibytes, number } from "../ui/format.js";
import { showCollection } from "./collection.js";

/** @import { ClusterNode } from "../api/types.js" */
/** @import { View } from "../router.js" */

/**
 * @param {ClusterNode} node
 * @param {() => Promise<void>} refresh
 */
function drainButton({ nodeID, name, draining }, refresh) {
  const path = route`/nodes/${nodeID}/drain`;
  if (draining) {
    return button({
      label: "Stop draining",
      subject: name,
      style: "small",
      run: () => call("DELETE", path).then(refresh),
    });
  }
  const ask = () =>
    openDialog({
      title: `Drain ${name}?`,
      text: "Its sandboxes move to other nodes, and it takes no new ones.",
      submit: "Drain",
      risk: "caution",
      run: () => call("POST", path).then(refresh),
    });
  return button({ label: "Drain", subject: name, style: "small", run: ask });
}

/** @param {View} view */
export function nodesScreen(view) {
  /** @returns {Promise<ClusterNode[]>} */
  async function load() {
    return identity().cluster ? call("GET", "/nodes", { signal: view.signal }) : [];
  }
  showCollection(view, {
    title: "Nodes",
    text: "The machines of the cluster.",
    load,
    columns: (refresh) => ({
      Node: (node) => h("strong", {}, node.name),
      State: (node) => statusBadge(node.draining ? "draining" : "ready"),
      Address: (node) => h("code", { class: "muted" }, node.address),
      Sandboxes: (node) => number(node.sandboxes),
      Memory: (node) => meter(node.usedMB, node.capacityMB, mebibytes),
      Actions: (node) => drainButton(node, refresh),
    }),
    empty: {
      icon: "server",
      title: "This daemon runs alone",
      text: "To spread sandboxes over several machines, see “Backup and clusters” in the manual.",
    },
  });
}
