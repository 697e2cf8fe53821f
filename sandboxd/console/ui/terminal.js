// A terminal whose screen the daemon keeps. The daemon sends styled text, so no escape sequence reaches this page.

import { fill, h } from "./dom.js";

/**
 * @typedef {object} Span
 * @property {string} text
 * @property {number | string} [fg] An index into the theme's palette, or `#rrggbb`.
 * @property {number | string} [bg]
 * @property {boolean} [bold]
 * @property {boolean} [dim]
 * @property {boolean} [italic]
 * @property {boolean} [underline]
 * @property {boolean} [inverse]
 * @property {boolean} [wide]
 * @property {boolean} [cursor]
 */
/** @typedef {{ rows: number, lines: { row: number, spans: Span[] }[] }} ScreenUpdate */

const STYLES = /** @type {const} */ (["bold", "dim", "italic", "underline", "wide", "cursor"]);
const NAMED_KEY = /^(Enter|Tab|Backspace|Escape|Arrow\w+|Home|End|Page(Up|Down)|Insert|Delete|F\d+)$/;
// In characters. Even if each takes six bytes of JSON, a message stays within the daemon's 256 KiB.
const MAX_PASTE = 40_000;
const RULER_LENGTH = 100;

/** @param {number | string | undefined} colour */
function cssColour(colour) {
  return typeof colour === "number" ? `var(--ansi-${colour})` : (colour ?? "");
}

/**
 * The palette is light, so as a ground it is darkened unless the text is black.
 * @param {Span} span
 */
function groundOf({ fg, bg, inverse }) {
  const isLightOnLight = typeof bg === "number" && typeof fg !== "string" && fg !== 0 && !inverse;
  return isLightOnLight ? `color-mix(in srgb, ${cssColour(bg)} 35%, black)` : cssColour(bg);
}

/** @param {Span} span */
function spanElement(span) {
  const element = h("span", { class: STYLES.filter((style) => span[style]).join(" ") }, span.text);
  const foreground = cssColour(span.fg);
  const background = groundOf(span);
  element.style.color = span.inverse ? background || "var(--terminal)" : foreground;
  element.style.backgroundColor = span.inverse ? foreground || "var(--terminal-text)" : background;
  return element;
}

/**
 * Whether a key press is the browser's, and not the guest's.
 * @param {KeyboardEvent} event
 */
function isForBrowser({ key, ctrlKey, metaKey, shiftKey, isComposing }) {
  const leavesTerminal = shiftKey && key === "Tab";
  const usesClipboard = (ctrlKey && shiftKey && /^[cv]$/i.test(key)) || (shiftKey && key === "Insert");
  return isComposing || metaKey || leavesTerminal || usesClipboard;
}

export class Terminal {
  #send;
  #lines = h("div", { class: "terminal-lines" });
  #ruler = h("div", { class: "terminal-ruler", "aria-hidden": "true" }, "0".repeat(RULER_LENGTH));
  // A real field, so that phones show their keyboard and input methods can compose.
  #input = h("textarea", {
    "aria-label": "Terminal input",
    autocapitalize: "off",
    autocorrect: "off",
    spellcheck: "false",
  });
  #wheelPixels = 0;
  element = h("div", { class: "terminal" }, this.#lines, this.#ruler, this.#input);

  /**
   * @param {(message: object) => void} send
   * @param {AbortSignal} signal
   */
  constructor(send, signal) {
    this.#send = send;
    this.#input.addEventListener("keydown", (event) => this.#onKey(event));
    this.#input.addEventListener("paste", (event) => this.#onPaste(event));
    this.#input.addEventListener("compositionend", () => this.#sendTyped());
    this.#input.addEventListener("input", (event) => {
      if (!(event instanceof InputEvent && event.isComposing)) this.#sendTyped();
    });
    this.element.addEventListener("click", () => {
      // Taking the focus would drop a selection that the user is about to copy.
      if (getSelection()?.isCollapsed) this.focus();
    });
    this.element.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });

    const observer = new ResizeObserver(() => this.sendSize());
    observer.observe(this.#lines);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  focus() {
    this.#input.focus({ preventScroll: true });
  }

  /** How many characters fit, or null while the terminal is hidden. */
  size() {
    const ruler = this.#ruler.getBoundingClientRect();
    if (ruler.width === 0) return null;
    const cols = Math.floor(this.#lines.clientWidth / (ruler.width / RULER_LENGTH));
    return { cols, rows: Math.floor(this.#lines.clientHeight / ruler.height) };
  }

  sendSize() {
    const size = this.size();
    if (size) this.#send({ type: "resize", ...size });
  }

  /** @param {ScreenUpdate} update */
  draw({ rows, lines }) {
    while (this.#lines.childElementCount < rows) this.#lines.append(h("div"));
    while (this.#lines.childElementCount > rows) this.#lines.lastElementChild?.remove();
    for (const { row, spans } of lines) {
      const line = this.#lines.children[row];
      if (line instanceof HTMLElement) fill(line, spans.map(spanElement));
    }
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (isForBrowser(event)) return;
    const { key, ctrlKey: ctrl, altKey: alt, shiftKey: shift } = event;
    // AltGr, and Option on a Mac, type characters. Like all plain characters, those arrive as input.
    const isChord = (ctrl || alt) && /^[ -~]$/.test(key) && !event.getModifierState("AltGraph");
    if (!isChord && !NAMED_KEY.test(key)) return;
    event.preventDefault();
    this.#send({ type: "key", key, ctrl, alt, shift });
  }

  #sendTyped() {
    if (this.#input.value) this.#send({ type: "text", text: this.#input.value });
    this.#input.value = "";
  }

  /** @param {ClipboardEvent} event */
  #onPaste(event) {
    event.preventDefault();
    const characters = [...(event.clipboardData?.getData("text/plain") ?? "")];
    for (let start = 0; start < characters.length; start += MAX_PASTE) {
      this.#send({ type: "paste", text: characters.slice(start, start + MAX_PASTE).join("") });
    }
  }

  /** @param {WheelEvent} event */
  #onWheel(event) {
    event.preventDefault();
    const lineHeight = this.#ruler.offsetHeight;
    this.#wheelPixels -= event.deltaY;
    const lines = Math.trunc(this.#wheelPixels / lineHeight);
    this.#wheelPixels -= lines * lineHeight;
    if (lines !== 0) this.#send({ type: "scroll", lines });
  }
}
