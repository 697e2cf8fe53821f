// Who is signed in, and which tenant an administrator is looking at.
//
// The token is in sessionStorage, which only this tab and this origin can read. A cookie would also go to guests' ports.
// The API key is traded for the token, and is never stored.

import { hasStatus, messageOf, send } from "./http.js";

/** @import { Identity } from "./types.js" */

export const ALL_TENANTS = "*";
const TOKEN = "sandboxd.token";
const SCOPE = "sandboxd.scope";

/** @type {Identity | null} */
let signedIn = null;
/** @type {(problem?: string) => void} */
let signedOutHandler = () => {};

export function isSignedIn() {
  return signedIn !== null;
}

export function identity() {
  if (!signedIn) throw new Error("You are signed out.");
  return signedIn;
}

export function token() {
  return sessionStorage.getItem(TOKEN) ?? "";
}

export function authorization() {
  return { Authorization: `Bearer ${token()}` };
}

/** A tenant's name, or `ALL_TENANTS`. */
export function scope() {
  return sessionStorage.getItem(SCOPE) ?? identity().tenant;
}

/** @param {string} tenant */
export function setScope(tenant) {
  sessionStorage.setItem(SCOPE, tenant);
}

/** The tenant for routes that cannot cover all tenants. */
export function currentTenant() {
  return scope() === ALL_TENANTS ? identity().tenant : scope();
}

function forget() {
  signedIn = null;
  sessionStorage.removeItem(TOKEN);
  sessionStorage.removeItem(SCOPE);
}

export async function restoreSession() {
  if (!token()) return;
  try {
    const response = await send("GET", "/whoami", { headers: authorization() });
    signedIn = await response.json();
  } catch (error) {
    if (hasStatus(error, 401)) forget();
    throw error;
  }
}

/** Signs out if the session is over. A 401 is no proof of that, as a guest can cause one, and choose its words. */
export async function checkSession() {
  try {
    await send("GET", "/whoami", { headers: authorization() });
  } catch (error) {
    if (hasStatus(error, 401)) endSession(messageOf(error));
  }
}

/** @param {Response} response */
async function begin(response) {
  const session = await response.json();
  forget();
  sessionStorage.setItem(TOKEN, session.token);
  await restoreSession();
}

/** @param {string} key */
export async function signIn(key) {
  if (!/^[ -~]+$/.test(key)) throw new Error("An API key has only ASCII characters.");
  await begin(await send("POST", "/console/sessions", { headers: { "X-API-Key": key } }));
}

/** @param {string} ticket */
export async function redeemTicket(ticket) {
  await begin(await send("POST", "/console/tickets/redeem", { json: { ticket } }));
}

export async function signOut() {
  try {
    await send("DELETE", "/console/sessions/current", { headers: authorization() });
  } finally {
    endSession();
  }
}

/** @param {string} [problem] Why the daemon no longer takes the token. */
function endSession(problem) {
  if (!signedIn) return;
  forget();
  signedOutHandler(problem);
}

/** @param {(problem?: string) => void} handler */
export function onSignedOut(handler) {
  signedOutHandler = handler;
}
