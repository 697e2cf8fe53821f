// Follows the history of one sandbox or of many, by long polls.

import { call } from "./client.js";
import { rest } from "./polling.js";

/** @import { Entry, HistoryPage } from "./types.js" */

const PAGE_SIZE = 1000;
const WAIT_SECONDS = 20;
// So that a busy daemon's entries come in batches.
const REST_MS = 300;

/**
 * Yields the newest `backlog` entries, and then each batch of new entries. A batch is oldest first, and may be empty.
 * @param {string} path
 * @param {{ tenant: string, kinds?: string, backlog: number, signal: AbortSignal }} options
 * @returns {AsyncGenerator<Entry[]>}
 */
export async function* followHistory(path, { tenant, kinds, backlog, signal }) {
  /** @type {HistoryPage} */
  let page = await call("GET", path, { tenant, signal, query: { kinds, limit: backlog } });
  while (!signal.aborted) {
    yield page.entries;
    if (!page.more) await rest(REST_MS, signal);
    const query = { kinds, limit: PAGE_SIZE, after: page.cursor, wait: WAIT_SECONDS };
    page = await call("GET", path, { tenant, signal, query });
  }
}
