// The files of a sandbox and those of a volume, behind one interface.

import { route, send } from "./http.js";

/** @import { Sandbox, Volume } from "./types.js" */

/**
 * @typedef {object} FileEntry
 * @property {string} name
 * @property {boolean} isDirectory
 * @property {number} size
 * @property {string} modified
 * @property {string} [target] What a symlink points to.
 */

/**
 * @typedef {object} FileStore
 * @property {(path: string, signal?: AbortSignal) => Promise<FileEntry[]>} list
 * @property {(path: string, signal?: AbortSignal) => Promise<Response>} read
 * @property {(path: string, bytes: Blob) => Promise<unknown>} write
 * @property {(path: string) => Promise<unknown>} makeDirectory
 * @property {(path: string) => Promise<unknown>} remove
 */

/**
 * @param {Sandbox} sandbox
 * @param {boolean} asRoot
 * @returns {FileStore}
 */
export function sandboxFiles(sandbox, asRoot) {
  /** @type {Record<string, string>} */
  const headers = { "X-Access-Token": sandbox.envdAccessToken };
  if (asRoot) headers.Authorization = `Basic ${btoa("root:")}`;
  return {
    async list(path, signal) {
      const json = { path, depth: 1 };
      const response = await send("POST", "/filesystem.Filesystem/ListDir", { headers, json, signal });
      /** @type {{ entries?: Record<string, string>[] }} */
      const { entries = [] } = await response.json();
      return entries.map((entry) => ({
        name: entry.name,
        isDirectory: entry.type === "FILE_TYPE_DIRECTORY",
        size: Number(entry.size),
        modified: entry.modifiedTime,
        target: entry.symlinkTarget,
      }));
    },
    read: (path, signal) => send("GET", "/files", { headers, query: { path }, signal }),
    write: (path, bytes) => send("POST", "/files", { headers, query: { path }, bytes }),
    makeDirectory: (path) => send("POST", "/filesystem.Filesystem/MakeDir", { headers, json: { path } }),
    remove: (path) => send("POST", "/filesystem.Filesystem/Remove", { headers, json: { path } }),
  };
}

/**
 * Only the guest knows where its default user's home is.
 * @param {Sandbox} sandbox
 * @param {AbortSignal} signal
 * @returns {Promise<string>}
 */
export async function homeDirectory(sandbox, signal) {
  const headers = { "X-Access-Token": sandbox.envdAccessToken };
  const response = await send("POST", "/filesystem.Filesystem/Stat", { headers, json: { path: "~" }, signal });
  const { entry } = await response.json();
  return entry.path;
}

/**
 * @param {Volume} volume
 * @returns {FileStore}
 */
export function volumeFiles(volume) {
  const headers = { Authorization: `Bearer ${volume.token}` };
  const base = route`/volumecontent/${volume.volumeID}`;
  return {
    async list(path, signal) {
      const response = await send("GET", `${base}/dir`, { headers, query: { path }, signal });
      /** @type {Record<string, string>[]} */
      const entries = await response.json();
      return entries.map((entry) => ({
        name: entry.name,
        isDirectory: entry.type === "directory",
        size: Number(entry.size),
        modified: entry.mtime,
        target: entry.target,
      }));
    },
    read: (path, signal) => send("GET", `${base}/file`, { headers, query: { path }, signal }),
    write: (path, bytes) => send("PUT", `${base}/file`, { headers, query: { path, force: "true" }, bytes }),
    makeDirectory: (path) => send("POST", `${base}/dir`, { headers, query: { path } }),
    remove: (path) => send("DELETE", `${base}/path`, { headers, query: { path } }),
  };
}

/**
 * Reads no more than `limit` bytes, whatever size the guest has claimed.
 * @param {Response} response
 * @param {number} limit
 */
export async function readUpTo(response, limit) {
  const reader = response.body?.getReader();
  const chunks = [];
  let size = 0;
  while (reader && size <= limit) {
    const { value } = await reader.read();
    if (!value) break;
    chunks.push(value);
    size += value.length;
  }
  await reader?.cancel();
  // A blob's URL has the console's origin. With this type, no browser runs the blob as a page.
  return { blob: new Blob(chunks).slice(0, limit, "application/octet-stream"), isWhole: size <= limit };
}
