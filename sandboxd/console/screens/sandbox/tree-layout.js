// Arranges a family of sandboxes and snapshots in lines. One sandbox's steps follow each other, and the rest branch off.

/** @import { TreeNode } from "../../api/types.js" */

/**
 * @typedef {object} Step
 * @property {TreeNode} node
 * @property {number} count More than 1 if the step stands for a run of superseded checkpoints.
 * @property {Step[][]} branches
 */

// Deeper branches follow their parent without indenting.
const MAX_DEPTH = 8;

/** @param {TreeNode} node */
export function isSandbox(node) {
  return node.kind === "sandbox" || node.kind === "fork";
}

/** @param {TreeNode} node */
export function isSuperseded(node) {
  return !node.kept && (node.kind === "checkpoint" || node.kind === "suspend");
}

/**
 * A node of the kind `now` for the present state of each sandbox that has steps of its own.
 * @param {TreeNode[]} nodes
 * @param {string} current The sandbox on the screen, which always gets one.
 * @returns {TreeNode[]}
 */
function presentStates(nodes, current) {
  const withSteps = new Set(nodes.filter((node) => !isSandbox(node)).map((node) => node.sandboxID));
  return nodes
    .filter((node) => node.head && (node.head !== node.id || node.id === current || withSteps.has(node.id)))
    .map((node) => ({ ...node, id: `${node.id}@now`, kind: "now", parent: node.head, createdAt: null }));
}

/**
 * Returns the line that starts at the family's first node.
 * @param {TreeNode[]} stored
 * @param {string} current
 */
export function layOut(stored, current) {
  const present = presentStates(stored, current);
  const nodes = [...stored, ...present];
  const byId = new Map(nodes.map((node) => [node.id, node]));
  /** @type {Map<string | null, TreeNode[]>} */
  const children = new Map();
  for (const node of nodes) {
    const siblings = children.get(node.parent) ?? [];
    siblings.push(node);
    children.set(node.parent, siblings);
  }

  // After a rollback, the steps that lead to the present stay in line, and those that were undone branch off.
  const leadsToPresent = new Set();
  for (const now of present) {
    /** @type {TreeNode | undefined} */
    let node = now;
    while (node?.sandboxID === now.sandboxID && !leadsToPresent.has(node)) {
      leadsToPresent.add(node);
      node = byId.get(node.parent ?? "");
    }
  }

  /**
   * @param {TreeNode} first
   * @param {number} depth
   * @returns {Step[]}
   */
  function lineFrom(first, depth) {
    /** @type {Step[]} */
    const line = [];
    /** @type {TreeNode | undefined} */
    let node = first;
    while (node) {
      /** @type {TreeNode[]} */
      const all = children.get(node.id) ?? [];
      const own = all.filter((child) => child.sandboxID === first.sandboxID);
      const next = own.find((child) => leadsToPresent.has(child)) ?? own.at(-1);
      const branches = all.filter((child) => child !== next).map((child) => lineFrom(child, depth + 1));

      const last = line.at(-1);
      const extendsRun = last && last.branches.length === 0 && isSuperseded(last.node) && isSuperseded(node);
      const count = extendsRun ? last.count + 1 : 1;
      if (extendsRun) line.pop();
      if (depth < MAX_DEPTH) line.push({ node, count, branches });
      else line.push({ node, count, branches: [] }, ...branches.flat());
      node = next;
    }
    return line;
  }

  return stored.length > 0 ? lineFrom(stored[0], 0) : [];
}
