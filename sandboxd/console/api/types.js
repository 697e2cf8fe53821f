// The parts of the API's JSON that the console reads. /openapi.json describes all of it.

/**
 * @typedef {object} Identity
 * @property {string} tenant
 * @property {boolean} admin
 * @property {string} keyID
 * @property {boolean} cluster
 * @property {string} version
 */

/** @typedef {"running" | "paused" | "suspended" | "lost" | "ended"} Status */

/**
 * @typedef {object} SandboxSummary What a row of the list shows.
 * @property {string} sandboxID
 * @property {string} tenant
 * @property {string | null} [name]
 * @property {string} templateID
 * @property {Status} status
 * @property {number} cpuCount
 * @property {number} memoryMB
 * @property {string} startedAt
 * @property {string} endAt
 * @property {string} [endedAt]
 * @property {string} [endMessage]
 * @property {Record<string, string>} metadata
 */

/**
 * @typedef {object} SandboxDetails
 * @property {string} envdAccessToken
 * @property {string | null} trafficAccessToken
 * @property {string | null} user
 * @property {string | null} workdir
 * @property {string | null} mishap
 * @property {string | null} node
 * @property {number} diskSizeMB
 * @property {number | null} checkpointSeconds
 * @property {number | null} [keepCheckpoints]
 * @property {{ onTimeout: string }} lifecycle
 * @property {{ source: string, path: string, mode: string }[]} mounts
 * @property {Network} network
 */

/** @typedef {SandboxSummary & SandboxDetails} Sandbox */

/** @typedef {{ allow: string[], deny: string[], always: string[] }} Policy */

/**
 * @typedef {object} Network
 * @property {string[]} allowOut
 * @property {string[]} denyOut
 * @property {Policy | null} policy
 * @property {Policy} [defaultPolicy]
 * @property {Record<string, { transform: { headers: Record<string, string> } }[]>} rules
 * @property {{ name: string, hosts: string[] }[]} secrets
 */

/**
 * @typedef {object} Decision
 * @property {string} time
 * @property {string} kind
 * @property {boolean} allowed
 * @property {string} host
 * @property {number} [port]
 * @property {string} [method]
 * @property {string} [path]
 * @property {string} reason
 * @property {string[]} [secrets]
 */

/**
 * @typedef {object} Entry One entry of the history. Its `kind` says which of the optional fields it has.
 * @property {string} time
 * @property {string} sandboxID
 * @property {string} tenant
 * @property {string} kind
 * @property {string} level
 * @property {string} message
 * @property {Status} [state]
 * @property {string} [cause]
 * @property {string} [detail]
 * @property {string} [name]
 * @property {string} [templateID]
 * @property {number} [cpuCount]
 * @property {number} [memoryMB]
 * @property {string} [startedAt]
 * @property {string} [endAt]
 * @property {string} [run]
 * @property {string} [text]
 * @property {string} [user]
 * @property {string} [language]
 * @property {string} [outcome]
 * @property {number} [durationMs]
 * @property {number} [exitCode]
 * @property {number | string} [signal]
 * @property {string} [error]
 * @property {Decision} [decision]
 */

/** @typedef {{ entries: Entry[], cursor: string, more: boolean }} HistoryPage */

/**
 * @typedef {object} Usage
 * @property {string} timestamp
 * @property {number | null} cpuPercent
 * @property {number | null} memoryBytes
 * @property {number | null} diskBytes
 * @property {number | null} receivedBytesPerSecond
 * @property {number | null} sentBytesPerSecond
 */

/**
 * @typedef {object} TreeNode
 * @property {string} id
 * @property {string} kind
 * @property {string | null} parent
 * @property {string} sandboxID
 * @property {string | null} createdAt
 * @property {string | null} name
 * @property {boolean} kept
 * @property {Status | null} status
 * @property {string | null} head
 */

/**
 * @typedef {object} Port
 * @property {number} port
 * @property {boolean} listening
 * @property {boolean} loopbackOnly
 * @property {string | null} url
 * @property {string[]} published
 */

/**
 * @typedef {object} ChangedFile
 * @property {string} path
 * @property {boolean} binary
 * @property {number} insertions
 * @property {number} deletions
 * @property {string | null} patch
 */

/**
 * @typedef {object} Build
 * @property {string} buildID
 * @property {string} status
 * @property {string} createdAt
 * @property {number} cpuCount
 * @property {number} memoryMB
 * @property {string[]} [tags]
 */

/** @typedef {Build & { templateID: string, buildCount: number }} Template */
/** @typedef {{ snapshotID: string, names: string[], sandboxID: string, createdAt: string }} Snapshot */
/** @typedef {{ volumeID: string, name: string, createdAt: string, token?: string }} Volume */
/** @typedef {{ secretID: string, name: string, currentVersion: number, updatedAt: string, placeholder: string }} Secret */
/** @typedef {{ keyID: string, tenant: string, admin: boolean, createdAt: string, key?: string }} Key */
/** @typedef {Record<string, number | undefined>} Amounts Quotas or usage, by the quota's name. */
/** @typedef {{ name: string, quotas: Amounts, usage: Amounts }} Tenant */

/**
 * @typedef {object} ClusterNode
 * @property {string} nodeID
 * @property {string} name
 * @property {string} address
 * @property {boolean} draining
 * @property {number} sandboxes
 * @property {number} usedMB
 * @property {number} capacityMB
 */

export {};
