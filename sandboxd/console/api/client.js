// Calls of the control plane, with the session's token.

import { hasStatus, route, send } from "./http.js";
import { authorization, checkSession, currentTenant, identity } from "./session.js";

/** @import { Options } from "./http.js" */
/** @typedef {Options & { tenant?: string }} CallOptions `tenant` is whom an administrator acts for. */

const PAGE_SIZE = 1000;

/**
 * @param {string} method
 * @param {string} path
 * @param {CallOptions} options
 */
async function request(method, path, options) {
  /** @type {Record<string, string>} */
  const headers = authorization();
  if (identity().admin) headers["Sandboxd-Tenant"] = options.tenant ?? currentTenant();
  try {
    return await send(method, path, { ...options, headers });
  } catch (error) {
    if (hasStatus(error, 401)) await checkSession();
    throw error;
  }
}

/**
 * Returns the answer's JSON, or null if the answer has no body.
 * @param {string} method
 * @param {string} path
 * @param {CallOptions} [options]
 * @returns {Promise<any>}
 */
export async function call(method, path, options = {}) {
  const response = await request(method, path, options);
  const text = await response.text();
  return text ? JSON.parse(text) : null;
}

/**
 * Calls `/sandboxes/ID` and then `suffix`, as the sandbox's tenant.
 * @param {{ sandboxID: string, tenant: string }} sandbox
 * @param {string} method
 * @param {string} suffix
 * @param {Options} [options]
 */
export function callSandbox(sandbox, method, suffix, options = {}) {
  return call(method, route`/sandboxes/${sandbox.sandboxID}` + suffix, { ...options, tenant: sandbox.tenant });
}

/**
 * Yields each page of a list, newest first.
 * @param {string} path
 * @param {CallOptions} options
 * @returns {AsyncGenerator<any[]>}
 */
export async function* pages(path, options) {
  /** @type {string | undefined} */
  let nextToken;
  do {
    const query = { ...options.query, limit: PAGE_SIZE, nextToken };
    const response = await request("GET", path, { ...options, query });
    yield await response.json();
    nextToken = response.headers.get("X-Next-Token") ?? undefined;
  } while (nextToken);
}

/**
 * @param {string} path
 * @param {CallOptions} options
 */
export async function listAll(path, options) {
  const items = [];
  for await (const page of pages(path, options)) items.push(...page);
  // The list of templates has null for a template that cannot be read.
  return items.filter((item) => item !== null);
}
