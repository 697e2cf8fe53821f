// R and Java through the JavaScript SDK. test_interpreter_full.py runs this, and gives it a sandbox.
import assert from 'node:assert/strict'
import { test } from 'node:test'

import { Sandbox } from '@e2b/code-interpreter'

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL', 'E2B_DOMAIN', 'SANDBOX_ID']) {
  assert.ok(process.env[name], `${name} is not set: run this through scripts/test-sdk.sh`)
}

const LONG_TIMEOUTS = { timeoutMs: 3_600_000, requestTimeoutMs: 300_000 }

for (const [language, code, text] of [
  ['r', 'cat("out\\n"); 6 * 7', '[1] 42'],
  ['java', 'System.out.print("out\\n"); 6 * 7', '42'],
]) {
  test(`a cell of ${language} gives its output and its value`, async () => {
    const box = await Sandbox.connect(process.env.SANDBOX_ID, LONG_TIMEOUTS)
    const execution = await box.runCode(code, { ...LONG_TIMEOUTS, language })
    assert.deepEqual([execution.logs.stdout.join(''), execution.text], ['out\n', text])
  })
}
