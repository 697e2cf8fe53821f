// The JavaScript SDKs' code interpreter and template builds. test_other_sdks.py runs this.
import assert from 'node:assert/strict'
import { test } from 'node:test'

import { Sandbox as Interpreter } from '@e2b/code-interpreter'
import { Sandbox, Template } from 'e2b'

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL', 'E2B_DOMAIN']) {
  assert.ok(process.env[name], `${name} is not set: run this through scripts/test-sdk.sh`)
}

const LONG_TIMEOUTS = { timeoutMs: 3_600_000, requestTimeoutMs: 300_000 }

test('cells give text, charts and errors, and a default context can be restarted', async (t) => {
  const box = await Interpreter.create(LONG_TIMEOUTS)
  t.after(() => box.kill())
  const run = (code, options) => box.runCode(code, { ...LONG_TIMEOUTS, ...options })

  assert.equal((await run('x = 6; x * 7')).text, '42')
  const [plot] = (await run("import matplotlib.pyplot as p; p.bar(['a'], [x]); p.show()")).results
  assert.equal(plot.chart.type, 'bar')
  assert.equal(plot.chart.elements[0].value, 6)

  const [python] = await box.listCodeContexts()
  await box.restartCodeContext(python)
  assert.equal((await run('x')).error.name, 'NameError')
})

test('a template is built, and a sandbox is made from it', async (t) => {
  const template = Template().fromBaseImage().setEnvs({ WORD: 'built' }).runCmd('echo $WORD >note')
  await Template.build(template, 'from-javascript', { cpuCount: 1, memoryMB: 128 })
  const sandbox = await Sandbox.create('from-javascript', LONG_TIMEOUTS)
  t.after(() => sandbox.kill())
  assert.equal(await sandbox.files.read('note'), 'built\n')
})
