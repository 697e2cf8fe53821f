// A sandbox's files.

import { homeDirectory, sandboxFiles } from "../../api/files.js";
import { checkbox } from "../../ui/controls.js";
import { fill, h } from "../../ui/dom.js";
import { fileBrowser } from "../../ui/file-browser.js";
import { goTo, linkTo } from "../../ui/links.js";
import { loading } from "../../ui/states.js";

/** @import { TabView } from "./page.js" */

/** @param {TabView} view */
export function filesTab({ sandbox, query, signal }) {
  const here = ["sandboxes", sandbox.sandboxID, "files"];
  const asRoot = query.get("user") === "root";
  const file = query.get("file");

  /** @param {string} path */
  function browse(path) {
    return fileBrowser({
      store: sandboxFiles(sandbox, asRoot),
      path,
      file,
      link: (target) => linkTo(here, { ...target, user: asRoot ? "root" : "" }),
      tools: checkbox("As root", asRoot, (checked) =>
        goTo(here, { path, file: file ?? "", user: checked ? "root" : "" }),
      ),
      signal,
    });
  }

  const path = query.get("path") ?? sandbox.workdir;
  if (path?.startsWith("/")) return browse(path);
  const content = h("div", { class: "stack" }, loading());
  homeDirectory(sandbox, signal).then(
    (home) => fill(content, browse(home)),
    () => fill(content, browse("/")),
  );
  return content;
}
