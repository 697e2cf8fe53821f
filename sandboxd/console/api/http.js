// Requests to the daemon that served this page, and their errors.

/**
 * @typedef {object} Options
 * @property {Record<string, string | number | undefined>} [query]
 * @property {Record<string, string>} [headers]
 * @property {object} [json]
 * @property {Blob} [bytes]
 * @property {AbortSignal} [signal]
 */

export class ApiError extends Error {
  /**
   * @param {number} status 0 if the daemon did not answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {unknown} error
 * @param {number} status
 */
export function hasStatus(error, status) {
  return error instanceof ApiError && error.status === status;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * A tag for template strings that keeps each value within its own segment of a path.
 * @param {TemplateStringsArray} texts
 * @param {string[]} values
 */
export function route(texts, ...values) {
  // No escape keeps a browser from resolving these two.
  if (values.includes(".") || values.includes("..")) throw new Error('"." and ".." are not names');
  return String.raw({ raw: texts }, ...values.map(encodeURIComponent));
}

/** @param {Response} response */
async function errorOf(response) {
  const problem = await response.json().catch(() => null);
  const message = problem?.detail ?? problem?.message ?? `the daemon answered with status ${response.status}`;
  return new ApiError(response.status, String(message));
}

/**
 * Throws an `ApiError` for any answer but a success.
 * @param {string} method
 * @param {string} path
 * @param {Options} [options]
 */
export async function send(method, path, { query = {}, headers = {}, json, bytes, signal } = {}) {
  const url = new URL(path, location.origin);
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined) url.searchParams.set(name, String(value));
  }
  const allHeaders = new Headers(headers);
  if (json) allHeaders.set("Content-Type", "application/json");
  if (bytes) allHeaders.set("Content-Type", "application/octet-stream");
  const body = json ? JSON.stringify(json) : bytes;

  let response;
  try {
    response = await fetch(url, { method, headers: allHeaders, body, signal, credentials: "omit", cache: "no-store" });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new ApiError(0, "The daemon does not answer. Check that `sandboxd serve` is running.");
  }
  if (!response.ok) throw await errorOf(response);
  return response;
}
