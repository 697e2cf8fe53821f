// Trades an API key for a session.

import { messageOf } from "../api/http.js";
import { signIn } from "../api/session.js";
import { whileBusy } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { textField } from "../ui/fields.js";
import { notice } from "../ui/states.js";

/**
 * @param {() => void} onSignedIn
 * @param {string} [firstProblem] Why the last session ended, or why a ticket was refused.
 */
export function signInScreen(onSignedIn, firstProblem) {
  const problem = h("div", { class: "slot" }, firstProblem && notice("error", firstProblem));
  const submit = h("button", { type: "submit", class: "button primary" }, "Sign in");
  const form = h(
    "form",
    { class: "card stack" },
    h("img", { src: "/console/icon.svg", alt: "", width: 40, height: 40 }),
    h("h1", {}, "Sign in to sandboxd"),
    textField("API key", { type: "password", name: "key", required: true, autocomplete: "off" }),
    problem,
    submit,
    h(
      "p",
      { class: "muted" },
      "Or run ",
      h("code", {}, "sandboxd console"),
      ", which opens this page already signed in.",
    ),
  );

  async function send() {
    try {
      await signIn(String(new FormData(form).get("key")).trim());
      onSignedIn();
    } catch (error) {
      fill(problem, notice("error", messageOf(error)));
    }
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    void whileBusy(submit, send);
  });
  return h("main", { class: "sign-in" }, form);
}
