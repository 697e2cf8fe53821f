// Line icons, each one path on a grid of 16 by 16.

import { svg } from "./dom.js";

/**
 * @param {number} x
 * @param {number} y
 * @param {number} r
 */
function circle(x, y, r) {
  return `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
}

const PATHS = {
  activity: "M1.5 8h3l2-5 3 10 2-5h3",
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  box: "M8 1.5l5.5 3.2v6.6L8 14.5l-5.5-3.2V4.7zM2.5 4.7L8 8l5.5-3.3M8 8v6.5",
  camera: `M1.5 5h3l1-2h5l1 2h3v8h-13z${circle(8, 8.7, 2.2)}`,
  check: "M3 8.5l3.5 3.5L13 4.5",
  clock: `${circle(8, 8, 6)}M8 4.5V8l2.5 1.5`,
  close: "M4 4l8 8M12 4l-8 8",
  code: "M5.5 4.5L2 8l3.5 3.5M10.5 4.5L14 8l-3.5 3.5",
  copy: "M5.5 5.5h8v8h-8zM2.5 10.5v-8h8",
  denied: `${circle(8, 8, 6)}M3.8 3.8l8.4 8.4`,
  diff: "M8 2.5v7M4.5 6h7M4.5 13h7",
  disk: "M2 9l2-6h8l2 6v4H2zM2 9h12M11.5 11v.1",
  download: "M8 2v8M4.5 7L8 10.5 11.5 7M2.5 13.5h11",
  external: "M9 2.5h4.5V7M13.5 2.5L7.5 8.5M11.5 10v3.5h-9v-9H6",
  file: "M3.5 1.5H9l3.5 3.5v9.5h-9zM9 1.5V5h3.5",
  flag: "M3.5 14.5v-12h9l-2 3 2 3h-9",
  folder: "M1.5 3H6l1.5 2h7v8h-13z",
  fork: `${circle(4.5, 12.5, 1.7)}${circle(4.5, 3.5, 1.7)}${circle(11.5, 4.5, 1.7)}M4.5 5.2v5.6M11.5 6.2c0 3-7 1.5-7 4.6`,
  globe: `${circle(8, 8, 6)}M2 8h12M8 2c-3.3 3.5-3.3 8.5 0 12M8 2c3.3 3.5 3.3 8.5 0 12`,
  key: `${circle(5, 11, 3)}M7.2 8.8L13.5 2.5M11 5l2 2`,
  layers: "M8 2l6.5 3.5L8 9 1.5 5.5zM1.5 9.5L8 13l6.5-3.5",
  leave: "M6.5 2.5h-4v11h4M6.5 8h7.5M11 5l3 3-3 3",
  lock: "M3 7h10v7H3zM5 7V5a3 3 0 0 1 6 0v2",
  moon: "M13.5 9.5A6 6 0 1 1 6.5 2.3a5.5 5.5 0 0 0 7 7.2z",
  pause: "M5.5 3v10M10.5 3v10",
  people: `${circle(6, 5, 2.5)}M1.5 13.5a4.5 4 0 0 1 9 0M11 2.8a2.5 2.5 0 0 1 0 4.4M12.5 10a4 4 0 0 1 2 3.5`,
  play: "M4.5 2.8v10.4L13 8z",
  plug: "M5.5 1.5v3M10.5 1.5v3M3.5 4.5h9V7a4.5 4.5 0 0 1-9 0zM8 11.5v3",
  plus: "M8 3v10M3 8h10",
  refresh: "M13.5 8a5.5 5.5 0 1 1-1.8-4.1L13.5 5.5M13.5 2v3.5H10",
  search: `${circle(7, 7, 4.5)}M10.5 10.5L14 14`,
  server: "M2 2.5h12v4.5H2zM2 9h12v4.5H2zM4.5 4.75v.1M4.5 11.25v.1",
  stop: "M3.5 3.5h9v9h-9z",
  terminal: "M3 4.5L6.5 8 3 11.5M8.5 12H13",
  theme: `${circle(8, 8, 6)}M8 2v12M8 5l4.5 1M8 8l5.5 1.5M8 11l3.5 1.5`,
  trash: "M2.5 4h11M6 4V2h4v2M4 4l.7 10h6.6L12 4",
  undo: "M5.5 2.5l-3 3 3 3M2.5 5.5H10a3.75 3.75 0 0 1 0 7.5H6",
  upload: "M8 10.5v-8M4.5 5.5L8 2l3.5 3.5M2.5 13.5h11",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
}
