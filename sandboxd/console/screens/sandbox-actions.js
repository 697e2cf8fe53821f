// What can be done to a sandbox's state, for the list and for the sandbox's own screen.

import { callSandbox } from "../api/client.js";
import { openDialog } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";

/** @import { SandboxSummary } from "../api/types.js" */
/** @import { Action } from "../ui/controls.js" */

/** @param {{ sandboxID: string, name?: string | null }} sandbox */
export function nameOf(sandbox) {
  return sandbox.name ?? sandbox.sandboxID;
}

/**
 * The actions that the sandbox's state allows.
 * @param {SandboxSummary} sandbox
 * @param {() => unknown} onChanged
 * @returns {Action[]}
 */
export function stateActions(sandbox, onChanged) {
  const name = nameOf(sandbox);

  /**
   * @param {string} done
   * @param {string} method
   * @param {string} suffix
   * @param {object} [json]
   */
  async function change(done, method, suffix, json) {
    await callSandbox(sandbox, method, suffix, { json });
    toast(`${done} ${name}`);
    await onChanged();
  }

  /** @type {Action} */
  const pause = { label: "Pause", icon: "pause", run: () => change("Paused", "POST", "/pause-in-memory") };
  /** @type {Action} */
  const suspend = { label: "Suspend", icon: "moon", run: () => change("Suspended", "POST", "/pause", {}) };
  /** @type {Action} */
  const resume = { label: "Resume", icon: "play", run: () => change("Resumed", "POST", "/connect", {}) };
  /** @type {Action} */
  const kill = {
    label: "Kill",
    icon: "trash",
    style: "danger",
    run: () =>
      openDialog({
        title: `Kill ${name}?`,
        text: "Its processes, its disk and its checkpoints are destroyed. Its snapshots and its history stay.",
        submit: "Kill",
        risk: "danger",
        run: () => change("Killed", "DELETE", ""),
      }),
  };

  const byStatus = {
    running: [pause, suspend, kill],
    paused: [resume, suspend, kill],
    suspended: [resume, kill],
    lost: [kill],
    ended: [],
  };
  return byStatus[sandbox.status] ?? [];
}
