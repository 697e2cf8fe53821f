// Repeats work for as long as a screen is shown.

/**
 * Waits, and then waits on while the tab is hidden: a browser has only six connections to the daemon for all its tabs.
 * @param {number} milliseconds
 * @param {AbortSignal} signal
 */
export async function rest(milliseconds, signal) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  while (document.hidden && !signal.aborted) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Runs `work` now, and again after each rest, until the signal aborts.
 * @param {number} milliseconds
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} work Must not throw.
 */
export async function repeat(milliseconds, signal, work) {
  while (!signal.aborted) {
    await work();
    await rest(milliseconds, signal);
  }
}
