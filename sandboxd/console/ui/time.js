// Times, in the browser's time zone.

import { h } from "./dom.js";
import { duration } from "./format.js";

const MINUTE_MS = 60_000;
const REFRESH_MS = 10_000;
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const FULL = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });

/** @param {number} time */
function fromNow(time) {
  const ahead = time - Date.now();
  if (Math.abs(ahead) < MINUTE_MS) return ahead > REFRESH_MS ? "in under a minute" : "just now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

/**
 * @param {string | null | undefined} timestamp
 * @param {string} kind
 * @param {(time: number) => string} describe
 */
function timeElement(timestamp, kind, describe) {
  // A guest chooses its files' times.
  const time = Date.parse(timestamp ?? "");
  if (Number.isNaN(time)) return null;
  return h("time", { class: kind, datetime: timestamp, title: FULL.format(time) }, describe(time));
}

/**
 * Such as "5 min ago". It keeps itself current.
 * @param {string | null | undefined} timestamp
 */
export function relativeTime(timestamp) {
  return timeElement(timestamp, "relative", fromNow);
}

/**
 * The time of day, with the date unless that is today.
 * @param {number} time
 */
export function clock(time) {
  const isToday = new Date(time).toDateString() === new Date().toDateString();
  return isToday ? CLOCK.format(time) : `${DAY.format(time)} ${CLOCK.format(time)}`;
}

/** @param {string} timestamp */
export function clockTime(timestamp) {
  return timeElement(timestamp, "clock", clock);
}

export function keepTimesFresh() {
  setInterval(() => {
    for (const element of document.querySelectorAll("time.relative")) {
      const text = fromNow(Date.parse(element.getAttribute("datetime") ?? ""));
      if (element.textContent !== text) element.textContent = text;
    }
  }, REFRESH_MS);
}
