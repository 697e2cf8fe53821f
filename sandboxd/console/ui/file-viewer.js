// Shows and downloads a guest's file. Its bytes become text, a raster image or a download, and never a page.

import { readUpTo } from "../api/files.js";
import { h } from "./dom.js";
import { bytes, MIB } from "./format.js";
import { emptyState, notice } from "./states.js";

/** @import { FileStore } from "../api/files.js" */

const MAX_TEXT_BYTES = MIB / 4;
const MAX_IMAGE_BYTES = 16 * MIB;
const MAX_DOWNLOAD_BYTES = 512 * MIB;
const DOWNLOAD_URL_MS = 60_000;
// SVG is not here, as it can hold scripts.
const IMAGE_TYPES = new Map([
  ["gif", "image/gif"],
  ["jpeg", "image/jpeg"],
  ["jpg", "image/jpeg"],
  ["png", "image/png"],
  ["webp", "image/webp"],
]);

/** @param {string} path */
export function baseName(path) {
  return path.slice(path.lastIndexOf("/") + 1);
}

/**
 * @param {FileStore} store
 * @param {string} path
 */
export async function download(store, path) {
  const { blob, isWhole } = await readUpTo(await store.read(path), MAX_DOWNLOAD_BYTES);
  if (!isWhole) throw new Error(`The console downloads at most ${bytes(MAX_DOWNLOAD_BYTES)}. Use \`sandboxd cp\`.`);
  const url = URL.createObjectURL(blob);
  h("a", { href: url, download: baseName(path) }).click();
  setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_URL_MS);
}

/** @param {string} text */
function cannotShow(text) {
  return emptyState({ icon: "file", title: "No preview", text });
}

/**
 * @param {Blob} image
 * @param {string} path
 */
async function imagePreview(image, path) {
  const element = h("img", { src: URL.createObjectURL(image), alt: baseName(path) });
  try {
    await element.decode();
    return h("div", { class: "card preview" }, element);
  } catch {
    return cannotShow("This file is not the image that its name says.");
  } finally {
    URL.revokeObjectURL(element.src);
  }
}

/**
 * @param {FileStore} store
 * @param {string} path
 * @param {AbortSignal} signal
 */
export async function filePreview(store, path, signal) {
  const imageType = IMAGE_TYPES.get(path.slice(path.lastIndexOf(".") + 1).toLowerCase());
  const limit = imageType ? MAX_IMAGE_BYTES : MAX_TEXT_BYTES;
  const { blob, isWhole } = await readUpTo(await store.read(path, signal), limit);
  if (imageType && !isWhole) return cannotShow(`This image is over ${bytes(limit)}. Download it to see it.`);
  if (imageType) return imagePreview(new Blob([blob], { type: imageType }), path);

  const text = await blob.text();
  if (text === "") return cannotShow("This file is empty.");
  if (text.includes("\0")) return cannotShow("This file is not text. Download it to open it.");
  return [
    !isWhole && notice("info", `This is the first ${bytes(limit)}. Download the file to see the rest.`),
    h("pre", { class: "card code", tabindex: 0, role: "region", "aria-label": "Contents" }, text),
  ];
}
