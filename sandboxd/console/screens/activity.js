// The history of all sandboxes together.

import { scope } from "../api/session.js";
import { pageHeader } from "../ui/page.js";
import { timeline } from "../ui/timeline.js";

/** @import { View } from "../router.js" */

/** @param {View} view */
export function activityScreen({ root, signal }) {
  root.append(
    pageHeader({ title: "Activity", text: "What every sandbox runs and tries to reach, as it happens." }),
    timeline({ path: "/events", tenant: scope(), namesSandboxes: true, command: "sandboxd events" }, signal),
  );
}
