// A copy of the list of sandboxes that stays current. It reads the list once, and then applies each change of state.

import { pages } from "./client.js";
import { followHistory } from "./history.js";
import { hasStatus } from "./http.js";
import { repeat } from "./polling.js";

/** @import { Entry, SandboxSummary } from "./types.js" */
/** @typedef {SandboxSummary & { searchText: string }} Row */

/** How many ended sandboxes are kept. The others have no limit but the tenants' quotas. */
export const MAX_ENDED = 10_000;
const RETRY_MS = 3000;

/**
 * Keeps only what the list shows, and so none of a sandbox's tokens.
 * @param {SandboxSummary} sandbox
 * @returns {Row}
 */
function toRow(sandbox) {
  const { sandboxID, tenant, name, templateID, status, cpuCount, memoryMB, metadata } = sandbox;
  const { startedAt, endAt, endedAt, endMessage } = sandbox;
  const labels = Object.entries(metadata).map(([key, value]) => `${key}=${value}`);
  const searchText = [sandboxID, name, templateID, tenant, ...labels].join(" ").toLowerCase();
  const times = { startedAt, endAt, endedAt };
  return {
    sandboxID,
    tenant,
    name,
    templateID,
    status,
    cpuCount,
    memoryMB,
    metadata,
    ...times,
    endMessage,
    searchText,
  };
}

export class SandboxIndex {
  /** @type {Map<string, Row>} */
  #rows = new Map();
  #options;
  /** Newest first. @type {Row[]} */
  sorted = [];
  isComplete = false;
  /** Why the copy is not current, if it is not. @type {unknown} */
  error = null;

  /** @param {{ tenant: string, ended: boolean, signal: AbortSignal, onChange: () => void }} options */
  constructor(options) {
    this.#options = options;
    void repeat(RETRY_MS, options.signal, () => this.#follow());
  }

  async #follow() {
    const { tenant, signal } = this.#options;
    try {
      // The cursor is taken before the list is read, so that no change falls between the two.
      const batches = followHistory("/events", { tenant, signal, kinds: "state", backlog: 0 });
      const hasHistory = await batches.next().then(
        () => true,
        (error) => (hasStatus(error, 501) ? false : Promise.reject(error)),
      );
      await this.#load();
      // With no history, each turn of `repeat` reads the list again.
      if (!hasHistory) return;
      for await (const entries of batches) await this.#apply(entries);
    } catch (error) {
      this.error = error;
      this.#publish();
    }
  }

  /** @param {string} [startedAfter] */
  #pages(startedAfter) {
    const { tenant, ended, signal } = this.#options;
    const state = ended ? "ended" : "running,paused,lost";
    return pages("/v2/sandboxes", { tenant, signal, query: { state, startedAfter } });
  }

  async #load() {
    const rows = new Map();
    for await (const page of this.#pages()) {
      for (const sandbox of page) rows.set(sandbox.sandboxID, toRow(sandbox));
      if (this.#options.ended && rows.size >= MAX_ENDED) break;
      // The first reading is shown page by page. A later one replaces the old rows at once.
      if (!this.isComplete) {
        this.#rows = rows;
        this.#publish();
      }
    }
    this.#rows = rows;
    this.isComplete = true;
    this.error = null;
    this.#publish();
  }

  /** @param {Entry[]} entries */
  async #apply(entries) {
    /** @type {number[]} */
    const startsOfUnknown = [];
    for (const entry of entries) {
      const row = this.#rows.get(entry.sandboxID);
      const status = entry.state;
      if (!status) continue;
      if ((status === "ended") !== this.#options.ended) this.#rows.delete(entry.sandboxID);
      else if (row) this.#rows.set(entry.sandboxID, { ...row, status, endAt: entry.endAt ?? row.endAt });
      else startsOfUnknown.push(Date.parse(entry.startedAt ?? entry.time));
    }
    // An entry has no labels, so new sandboxes are read from the list.
    if (startsOfUnknown.length > 0) {
      const earliest = new Date(Math.min(...startsOfUnknown)).toISOString();
      let count = 0;
      for await (const page of this.#pages(earliest)) {
        for (const sandbox of page) this.#rows.set(sandbox.sandboxID, toRow(sandbox));
        count += page.length;
        if (this.#options.ended && count >= MAX_ENDED) break;
      }
    }
    if (entries.length > 0) this.#publish();
  }

  #publish() {
    if (this.#options.signal.aborted) return;
    const dated = [...this.#rows.values()].map((row) => ({ row, time: Date.parse(row.endedAt ?? row.startedAt) }));
    dated.sort((a, b) => b.time - a.time);
    this.sorted = dated.map(({ row }) => row);
    if (this.#options.ended) {
      for (const row of this.sorted.splice(MAX_ENDED)) this.#rows.delete(row.sandboxID);
    }
    this.#options.onChange();
  }
}
