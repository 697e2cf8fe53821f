// Maps the URL's fragment, such as `#/sandboxes/ID/files?path=/tmp`, to a screen.

import { messageOf } from "./api/http.js";
import { activityScreen } from "./screens/activity.js";
import { keysScreen } from "./screens/keys.js";
import { nodesScreen } from "./screens/nodes.js";
import { sandboxScreen } from "./screens/sandbox/page.js";
import { sandboxesScreen } from "./screens/sandboxes.js";
import { secretsScreen } from "./screens/secrets.js";
import { snapshotsScreen } from "./screens/snapshots.js";
import { templateScreen } from "./screens/template.js";
import { templatesScreen } from "./screens/templates.js";
import { tenantsScreen } from "./screens/tenants.js";
import { volumeScreen, volumesScreen } from "./screens/volumes.js";
import { closeDialogs } from "./ui/dialog.js";
import { h } from "./ui/dom.js";
import { currentPlace, linkTo } from "./ui/links.js";
import { emptyState, notice } from "./ui/states.js";

/** @import { Shell } from "./screens/shell.js" */
/** @import { Place } from "./ui/links.js" */

/**
 * @typedef {object} View What a screen is given.
 * @property {HTMLElement} root The screen fills this.
 * @property {AbortSignal} signal Aborts when the user leaves the screen.
 * @property {Place} place
 * @property {(handler: (place: Place) => void) => void} onMove Keeps the screen when only the tab or the query changes.
 */
/** @typedef {(view: View) => void | Promise<void>} Screen */

/** @type {Map<string, { list: Screen, item?: Screen }>} */
const SECTIONS = new Map([
  ["sandboxes", { list: sandboxesScreen, item: sandboxScreen }],
  ["activity", { list: activityScreen }],
  ["snapshots", { list: snapshotsScreen }],
  ["templates", { list: templatesScreen, item: templateScreen }],
  ["volumes", { list: volumesScreen, item: volumeScreen }],
  ["secrets", { list: secretsScreen }],
  ["keys", { list: keysScreen }],
  ["tenants", { list: tenantsScreen }],
  ["nodes", { list: nodesScreen }],
]);

/** @type {Screen} */
function unknownScreen({ root }) {
  const action = h("a", { class: "button", href: linkTo(["sandboxes"]) }, "See the sandboxes");
  root.append(emptyState({ icon: "search", title: "There is no such page", text: "Check the address.", action }));
}

export class Router {
  #shell;
  #screen = new AbortController();
  /** @type {Place | null} */
  #place = null;
  /** @type {((place: Place) => void) | null} */
  #onMove = null;

  /** @param {Shell} shell */
  constructor(shell) {
    this.#shell = shell;
  }

  navigate() {
    const place = currentPlace();
    const previous = this.#place;
    this.#place = place;
    closeDialogs();
    if (this.#onMove && previous?.section === place.section && previous.id === place.id) {
      this.#onMove(place);
      return;
    }
    void this.#show(place);
    // A screen reader then starts at the new screen, and so does the Tab key.
    if (previous) this.#shell.main.focus({ preventScroll: true });
  }

  reload() {
    void this.#show(currentPlace());
  }

  stop() {
    this.#screen.abort();
    this.#onMove = null;
  }

  /** @param {Place} place */
  async #show(place) {
    this.stop();
    this.#screen = new AbortController();
    const { signal } = this.#screen;
    const root = h("div", { class: "screen" });
    this.#shell.main.replaceChildren(root);
    this.#shell.markSection(place.section);
    scrollTo(0, 0);

    const section = SECTIONS.get(place.section);
    const screen = (place.id ? section?.item : section?.list) ?? unknownScreen;
    /** @type {View["onMove"]} */
    const onMove = (handler) => {
      if (!signal.aborted) this.#onMove = handler;
    };
    try {
      await screen({ root, signal, place, onMove });
    } catch (error) {
      root.append(notice("error", messageOf(error)));
    }
  }
}
