// Charts of a sandbox's usage. The host measures it, so looking wakes no guest.

import { callSandbox } from "../../api/client.js";
import { Chart } from "../../ui/chart.js";
import { h } from "../../ui/dom.js";
import { bytes, MIB, number, plural } from "../../ui/format.js";
import { live } from "../../ui/live.js";
import { emptyState } from "../../ui/states.js";

/** @import { Usage } from "../../api/types.js" */
/** @import { Series } from "../../ui/chart.js" */
/** @import { TabView } from "./page.js" */

// The daemon keeps a sample for every 10 s. The finer readings of this many polls are drawn too.
const MAX_READINGS = 900;

/**
 * @param {Usage[]} samples
 * @param {Exclude<keyof Usage, "timestamp">} field
 * @param {string} [name]
 * @returns {Series}
 */
function seriesOf(samples, field, name = "") {
  const points = samples.flatMap((sample) => {
    const value = sample[field];
    return typeof value === "number" ? [{ time: Date.parse(sample.timestamp), value }] : [];
  });
  return { name, points: points.sort((a, b) => a.time - b.time) };
}

/**
 * The power of two that the values fit under.
 * @param {Series[]} series
 * @param {number} least
 */
function topOf(series, least) {
  const values = series.flatMap(({ points }) => points.map((point) => point.value));
  return 2 ** Math.ceil(Math.log2(Math.max(least, ...values)));
}

/** @param {TabView} view */
export function usageTab({ sandbox, signal }) {
  const cpu = new Chart("CPU", `100% is one of ${plural(sandbox.cpuCount, "vCPU")}`, (value) => `${number(value)}%`);
  const memory = new Chart("Memory", "Held on the host by this sandbox alone", bytes);
  const disk = new Chart("Disk", "Written since the VM started", bytes);
  const network = new Chart("Network", "Through the gateway", (value) => `${bytes(value)}/s`);
  const charts = h("div", { class: "charts" }, cpu.element, memory.element, disk.element, network.element);
  /** @type {Usage[]} */
  let readings = [];

  async function load() {
    /** @type {{ usage: Usage | null, samples: Usage[] }} */
    const { usage, samples } = await callSandbox(sandbox, "GET", "/stats", { signal });
    if (usage) readings = [...readings, usage].slice(-MAX_READINGS);
    return [...samples, ...readings];
  }

  /** @param {Usage[]} samples */
  function render(samples) {
    if (samples.length === 0) {
      return emptyState({ icon: "activity", title: "No samples", text: "Usage is measured while the sandbox runs." });
    }
    const written = [seriesOf(samples, "diskBytes")];
    const traffic = [seriesOf(samples, "receivedBytesPerSecond", "In"), seriesOf(samples, "sentBytesPerSecond", "Out")];
    cpu.show([seriesOf(samples, "cpuPercent")], 100 * sandbox.cpuCount);
    memory.show([seriesOf(samples, "memoryBytes")], sandbox.memoryMB * MIB);
    disk.show(written, topOf(written, MIB));
    network.show(traffic, topOf(traffic, 1024));
    return charts;
  }

  return live({ signal, load, render, seconds: 2 }).element;
}
