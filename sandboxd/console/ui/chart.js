// A chart of values over time.

import { fill, h, svg } from "./dom.js";
import { clock } from "./time.js";

/** @typedef {{ time: number, value: number }} Point */
/** @typedef {{ name: string, points: Point[] }} Series */

// The drawing's own units. It is stretched to fill its card.
const SIZE = 1000;
// Samples that are further apart have a suspend between them, and are not joined.
const MAX_GAP_MS = 45_000;
const MIN_SPAN_MS = 30_000;

/** @param {Point[]} points */
function unbrokenRuns(points) {
  /** @type {Point[][]} */
  const runs = [];
  points.forEach((point, index) => {
    if (index === 0 || point.time - points[index - 1].time > MAX_GAP_MS) runs.push([]);
    runs[runs.length - 1].push(point);
  });
  return runs;
}

export class Chart {
  /** @type {Series[]} */
  #series = [];
  #start = 0;
  #end = 0;
  /** Where the pointer is, from 0 at the left to 1. @type {number | null} */
  #pointer = null;
  #describe;
  #readout = h("div", { class: "chart-readout" });
  #scale = h("div", { class: "chart-scale" });
  #times = h("div", { class: "chart-times" });
  #marker = h("div", { class: "chart-marker", hidden: true });
  #drawing = svg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" });

  /**
   * @param {string} title
   * @param {string} hint
   * @param {(value: number) => string} describe
   */
  constructor(title, hint, describe) {
    this.#describe = describe;
    const plot = h("div", { class: "chart-plot" }, this.#drawing, this.#marker);
    plot.addEventListener("pointermove", (event) => {
      const { left, width } = plot.getBoundingClientRect();
      this.#pointer = (event.clientX - left) / width;
      this.#showValues();
    });
    plot.addEventListener("pointerleave", () => {
      this.#pointer = null;
      this.#showValues();
    });
    this.element = h(
      "section",
      { class: "card chart", "aria-label": title },
      h("header", {}, h("div", {}, h("h2", {}, title), h("small", {}, hint)), this.#readout),
      h("div", { class: "chart-body" }, this.#scale, plot, this.#times),
    );
  }

  /**
   * @param {Series[]} series Each is oldest first.
   * @param {number} top The value at the top of the scale.
   */
  show(series, top) {
    const times = series.flatMap(({ points }) => points.map((point) => point.time));
    this.#series = series;
    this.#end = times.length > 0 ? Math.max(...times) : Date.now();
    this.#start = Math.min(...times, this.#end - MIN_SPAN_MS);

    const paths = [];
    for (const [index, { points }] of series.entries()) {
      for (const run of unbrokenRuns(points)) {
        const xs = run.map((point) => (this.#shareOf(point.time) * SIZE).toFixed(1));
        const line = run.map((point, at) => `${xs[at]} ${((1 - Math.min(1, point.value / top)) * SIZE).toFixed(1)}`);
        // The closing `h0` draws a lone sample as a dot.
        const d = `M${line.join("L")}h0`;
        paths.push(svg("path", { class: `area series-${index}`, d: `${d}V${SIZE}H${xs[0]}z` }));
        paths.push(svg("path", { class: `line series-${index}`, d }));
      }
    }
    this.#drawing.replaceChildren(...paths);
    const marks = [top, top / 2, 0].map((value) => h("span", {}, this.#describe(value)));
    fill(this.#scale, marks);
    fill(this.#times, h("span", {}, clock(this.#start)), h("span", {}, clock(this.#end)));
    this.#showValues();
  }

  /** @param {number} time */
  #shareOf(time) {
    return (time - this.#start) / (this.#end - this.#start);
  }

  /** Shows the values under the pointer, or else the latest. */
  #showValues() {
    const wanted = this.#start + (this.#pointer ?? 1) * (this.#end - this.#start);
    let time = wanted;
    const values = this.#series.map(({ name, points }, index) => {
      const nearest = points.toSorted((a, b) => Math.abs(a.time - wanted) - Math.abs(b.time - wanted)).at(0);
      time = nearest?.time ?? time;
      const value = h("strong", {}, nearest ? this.#describe(nearest.value) : "Not measured");
      return h("span", {}, name && h("small", { class: `legend series-${index}` }, name), value);
    });
    this.#marker.hidden = this.#pointer === null;
    this.#marker.style.left = `${this.#shareOf(time) * 100}%`;
    fill(this.#readout, this.#pointer !== null && h("small", {}, clock(time)), values);
  }
}
