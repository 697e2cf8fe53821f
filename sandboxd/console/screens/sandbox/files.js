// A sandbox's files.

import { sandboxFiles } from "../../api/files.js";
import { checkbox } from "../../ui/controls.js";
import { fileBrowser } from "../../ui/file-browser.js";
import { goTo, linkTo } from "../../ui/links.js";

/** @import { Sandbox } from "../../api/types.js" */
/** @import { TabView } from "./page.js" */

/** @param {Sandbox} sandbox */
function firstDirectory({ workdir, user }) {
  if (workdir?.startsWith("/")) return workdir;
  // Only this user's home is known without asking the guest.
  return user === "user" ? "/home/user" : "/";
}

/** @param {TabView} view */
export function filesTab({ sandbox, query, signal }) {
  const here = ["sandboxes", sandbox.sandboxID, "files"];
  const asRoot = query.get("user") === "root";
  const path = query.get("path") ?? firstDirectory(sandbox);
  const file = query.get("file");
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
