// What surrounds every screen: the navigation, the tenant, the theme and signing out.

import { call } from "../api/client.js";
import { messageOf } from "../api/http.js";
import { ALL_TENANTS, identity, scope, setScope, signOut } from "../api/session.js";
import { button } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { capitalized } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { currentPlace, goTo, linkTo } from "../ui/links.js";
import { switchTheme } from "../ui/theme.js";
import { toast } from "../ui/toast.js";

/** @import { Tenant } from "../api/types.js" */
/** @import { IconName } from "../ui/icons.js" */
/** @typedef {ReturnType<typeof createShell>} Shell */

/** @type {Record<string, IconName>} */
const SECTIONS = {
  sandboxes: "box",
  activity: "activity",
  snapshots: "camera",
  templates: "layers",
  volumes: "disk",
  secrets: "lock",
};
/** @type {Record<string, IconName>} */
const ADMIN_SECTIONS = { tenants: "people", keys: "key", nodes: "server" };

/** @param {Record<string, IconName>} sections */
function links(sections) {
  return Object.entries(sections).map(([section, iconName]) =>
    h("a", { href: linkTo([section]), "data-section": section }, icon(iconName), capitalized(section)),
  );
}

/** @param {() => void} reload */
function tenantPicker(reload) {
  const select = h("select", { "aria-label": "Tenant" });
  let shown = "";

  /** @param {string[]} tenants */
  function show(tenants) {
    const values = [...new Set([identity().tenant, ...[...tenants, scope()].sort(), ALL_TENANTS])];
    if (values.join() === shown) return;
    shown = values.join();
    const options = values.map((value) => h("option", { value }, value === ALL_TENANTS ? "All tenants" : value));
    fill(select, options);
    select.value = scope();
  }

  function load() {
    call("GET", "/tenants").then(
      (/** @type {Tenant[]} */ tenants) => select.isConnected && show(tenants.map((tenant) => tenant.name)),
      (error) => select.isConnected && toast(messageOf(error), "error"),
    );
  }

  // A tenant may have been made since the last look.
  select.addEventListener("focus", load);
  select.addEventListener("change", () => {
    setScope(select.value);
    const { section, id } = currentPlace();
    if (id) goTo([section]);
    else reload();
  });
  show([]);
  load();
  return select;
}

/** @param {() => void} reload Shows the current screen anew. */
export function createShell(reload) {
  const { admin, tenant, version } = identity();
  const main = h("main", { tabindex: -1 });
  const nav = h(
    "nav",
    { "aria-label": "Sections" },
    links(SECTIONS),
    admin && [h("span", { class: "nav-heading" }, "Administration"), links(ADMIN_SECTIONS)],
  );
  const sidebar = h(
    "aside",
    { class: "sidebar" },
    h(
      "div",
      { class: "brand" },
      h("img", { src: "/console/icon.svg", alt: "", width: 26, height: 26 }),
      h("span", {}, "sandboxd"),
    ),
    h("div", { class: "tenant" }, h("small", {}, "Tenant"), admin ? tenantPicker(reload) : h("strong", {}, tenant)),
    nav,
    h(
      "div",
      { class: "sidebar-footer" },
      h("small", {}, `Version ${version}`),
      button({ label: "Switch theme", icon: "theme", style: "quiet icon-only", run: switchTheme }),
      button({ label: "Sign out", icon: "leave", style: "quiet icon-only", run: signOut }),
    ),
  );
  const skip = button({ label: "Skip to content", style: "skip", run: () => main.focus() });

  /** @param {string} section */
  function markSection(section) {
    for (const link of nav.querySelectorAll("a")) {
      link.ariaCurrent = link.dataset.section === section ? "page" : null;
      if (link.ariaCurrent) nav.scrollLeft = link.offsetLeft - nav.clientWidth / 3;
    }
  }

  return { element: h("div", { class: "shell" }, skip, sidebar, main), main, markSection };
}
