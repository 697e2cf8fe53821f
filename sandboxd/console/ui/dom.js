// Builds elements. A string only ever becomes a text node or an attribute's value, so nothing is parsed as markup.

/** @typedef {Node | string | number | false | null | undefined | Child[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => void)>} Attributes */

const SVG = "http://www.w3.org/2000/svg";
const FOCUSABLE = "a[href], button, input, select, summary, textarea";
// Control characters cannot be seen, and those that set a direction can make one name look like another.
const MISLEADING = /(?![\t\n\r])[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function toNodes(child) {
  if (Array.isArray(child)) return child.flatMap(toNodes);
  if (child instanceof Node) return [child];
  if (child === false || child === null || child === undefined || child === "") return [];
  return [document.createTextNode(String(child).replace(MISLEADING, "\ufffd"))];
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child} children
 */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.replace(/^on/, ""), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, String(value));
  }
  for (const node of toNodes(children)) element.append(node);
  return element;
}

/**
 * Makes an HTML element. An attribute such as `onclick` takes a listener.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes, ...children) {
  return build(document.createElementNS(SVG, tag), attributes, children);
}

/** @param {Element} control */
function nameOf(control) {
  return control.getAttribute("href") ?? control.getAttribute("aria-label") ?? control.textContent;
}

/**
 * Replaces an element's children. Those that stay are not moved, and the keyboard's focus stays where it was.
 * @param {HTMLElement} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const nodes = toNodes(children);
  const wanted = new Set(nodes);
  for (const node of [...parent.childNodes]) {
    if (!wanted.has(node)) node.remove();
  }
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }

  if (!focused || focused === document.activeElement) return;
  const successor = [...parent.querySelectorAll(FOCUSABLE)].find((control) => nameOf(control) === nameOf(focused));
  const target = successor ?? parent.closest("[tabindex]");
  if (target instanceof HTMLElement) target.focus({ preventScroll: true });
}
