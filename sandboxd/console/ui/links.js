// Reads and writes the URL's fragment: `#/SECTION/ID/TAB?QUERY`.

/** @typedef {{ section: string, id: string, tab: string, query: URLSearchParams }} Place */

/** @param {string} text */
function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** @returns {Place} */
export function currentPlace() {
  const [path, ...query] = location.hash.slice(1).split("?");
  const [section = "sandboxes", id = "", tab = ""] = path.split("/").filter(Boolean).map(decode);
  return { section, id, tab, query: new URLSearchParams(query.join("?")) };
}

/**
 * @param {string[]} parts
 * @param {Record<string, string | undefined>} [query] Empty values are left out.
 */
export function linkTo(parts, query = {}) {
  const search = new URLSearchParams();
  for (const [name, value] of Object.entries(query)) {
    if (value) search.set(name, value);
  }
  const path = `#/${parts.map(encodeURIComponent).join("/")}`;
  return search.size > 0 ? `${path}?${search}` : path;
}

/** @param {Parameters<typeof linkTo>} target */
export function goTo(...target) {
  location.hash = linkTo(...target);
}
