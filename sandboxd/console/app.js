// The console's entry point: signs in, and then shows the screen that the URL's fragment names.

import { messageOf } from "./api/http.js";
import { identity, isSignedIn, onSignedOut, redeemTicket, restoreSession } from "./api/session.js";
import { Router } from "./router.js";
import { createShell } from "./screens/shell.js";
import { signInScreen } from "./screens/sign-in.js";
import { closeDialogs } from "./ui/dialog.js";
import { applyTheme } from "./ui/theme.js";
import { keepTimesFresh } from "./ui/time.js";
import { clearToasts, toast } from "./ui/toast.js";

const TICKET_PREFIX = "#ticket=";

const app = /** @type {HTMLElement} */ (document.getElementById("app"));
/** @type {Router | null} */
let router = null;

function leave() {
  router?.stop();
  router = null;
  closeDialogs();
  clearToasts();
}

/** @param {string} [problem] */
function showSignIn(problem) {
  leave();
  document.title = "Sign in · sandboxd";
  app.replaceChildren(signInScreen(showConsole, problem));
  app.querySelector("input")?.focus();
}

function showConsole() {
  leave();
  const shell = createShell(() => router?.reload());
  app.replaceChildren(shell.element);
  router = new Router(shell);
  router.navigate();
}

async function start() {
  const hasTicket = location.hash.startsWith(TICKET_PREFIX);
  try {
    if (hasTicket) {
      const ticket = location.hash.slice(TICKET_PREFIX.length);
      // The ticket must not stay in the address bar.
      history.replaceState(null, "", location.pathname);
      await redeemTicket(ticket);
    } else {
      await restoreSession();
    }
  } catch (error) {
    showSignIn(messageOf(error));
    return;
  }
  if (isSignedIn()) showConsole();
  else showSignIn();
  // Anyone can send a user such a link, in the hope of getting the secrets that the user then stores.
  if (hasTicket) toast(`A link has signed you in to the tenant ${identity().tenant}`);
}

addEventListener("hashchange", () => {
  if (location.hash.startsWith(TICKET_PREFIX)) void start();
  else router?.navigate();
});
onSignedOut(showSignIn);
applyTheme();
keepTimesFresh();
void start();
