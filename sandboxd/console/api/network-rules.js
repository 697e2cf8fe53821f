// Changes one of a sandbox's network rules, and keeps the others. The API replaces all rules at once.

import { callSandbox } from "./client.js";

/** @import { Network, Sandbox } from "./types.js" */

const ALL_ADDRESSES = "0.0.0.0/0";

/**
 * The rules as `PUT /sandboxes/ID/network` takes them. In an answer, `allowOut` and `denyOut` also repeat the policy.
 * @param {Network} network
 */
export function rulesOf(network) {
  const own = network.policy ?? { allow: [], deny: [], always: [] };
  return {
    allowOut: network.allowOut.filter((rule) => !own.allow.includes(rule) && !own.always.includes(rule)),
    denyOut: network.denyOut.filter((rule) => !own.deny.includes(rule)),
    policy: structuredClone(network.defaultPolicy ?? own),
    rules: network.rules,
  };
}

/**
 * Takes the rule out of every list, and then puts it into the list for `effect`.
 * @param {Sandbox} sandbox
 * @param {string} rule
 * @param {"allow" | "deny" | "remove"} effect
 */
export async function changeRule(sandbox, rule, effect) {
  /** @type {Sandbox} */
  const current = await callSandbox(sandbox, "GET", "");
  const rules = rulesOf(current.network);
  const { policy } = rules;
  const winsAlready = rules.allowOut.includes(rule) || policy.always.includes(rule);
  if (effect === "allow" && winsAlready) return;

  for (const list of [rules.allowOut, rules.denyOut, policy.allow, policy.deny, policy.always]) {
    while (list.includes(rule)) list.splice(list.indexOf(rule), 1);
  }
  if (effect === "deny") policy.deny.push(rule);
  // E2B's way to allow a few hosts is to deny all, and list them where they win over that.
  if (effect === "allow") (rules.denyOut.includes(ALL_ADDRESSES) ? rules.allowOut : policy.allow).push(rule);
  await callSandbox(sandbox, "PUT", "/network", { json: rules });
}
