// The JavaScript SDK: each streaming call, and the rest briefly. test_other_sdks.py runs this.
import assert from 'node:assert/strict'
import { randomBytes, randomUUID } from 'node:crypto'
import { after, before, test } from 'node:test'
import { setTimeout as delay } from 'node:timers/promises'

import {
  ALL_TRAFFIC,
  CommandExitError,
  FileNotFoundError,
  FilesystemEventType,
  Sandbox,
  Secret,
  TimeoutError,
  Volume,
} from 'e2b'

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL', 'E2B_VOLUME_API_URL', 'E2B_DOMAIN']) {
  assert.ok(process.env[name], `${name} is not set: run this through scripts/test-sdk.sh`)
}

const DATA = randomBytes(300_000)
const LONG_TIMEOUTS = { timeoutMs: 3_600_000, requestTimeoutMs: 300_000 }
// The SDK encodes a metadata filter three times over.
const METADATA = { 'sdk &=': 'javascript 50%25 + é' }

let sandbox
before(async () => {
  sandbox = await Sandbox.create({ ...LONG_TIMEOUTS, metadata: METADATA, envs: { KEPT: 'yes' } })
})
after(() => sandbox?.kill())

async function create(t, template = 'base') {
  const created = await Sandbox.create(template, LONG_TIMEOUTS)
  t.after(() => created.kill())
  return created
}

async function newFolder() {
  const path = `/home/user/${randomUUID()}`
  assert.ok(await sandbox.files.makeDir(path))
  return path
}

async function eventually(probe) {
  const deadline = Date.now() + 60_000
  while (!(await probe())) {
    assert.ok(Date.now() < deadline, `waited in vain for ${probe}`)
    await delay(100)
  }
}

function exitsWith(exitCode) {
  return (error) => error instanceof CommandExitError && error.exitCode === exitCode
}

test('a sandbox is listed and described', async () => {
  const listed = await Sandbox.list({ query: { metadata: METADATA, state: ['running', 'paused'] } }).nextItems()
  assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId])
  const info = await sandbox.getInfo()
  assert.equal(info.state, 'running')
  assert.deepEqual(info.metadata, METADATA)
  assert.ok(info.startedAt < info.endAt)
})

test('metrics describe the guest', async () => {
  await eventually(async () => (await sandbox.getMetrics()).some((sample) => sample.memUsed > 0))
})

test('a sandbox is timed, restricted and killed', async (t) => {
  const own = await create(t)
  const { endAt } = await own.getInfo()
  await own.setTimeout(900_000)
  await own.updateNetwork({ denyOut: [ALL_TRAFFIC] })
  const info = await own.getInfo()
  assert.ok(info.endAt < endAt)
  assert.deepEqual(info.network.denyOut, [ALL_TRAFFIC])
  assert.ok(await own.kill())
  assert.equal(await own.isRunning(), false)
  await assert.rejects(own.commands.run('true'), TimeoutError)
})

test('a process goes on after a pause', async (t) => {
  const own = await create(t)
  const started = await own.commands.run('exec cat', { background: true, stdin: true, timeoutMs: 0 })
  await started.disconnect()
  assert.ok(await own.pause())
  const resumed = await Sandbox.connect(own.sandboxId, LONG_TIMEOUTS)
  const handle = await resumed.commands.connect(started.pid)
  await handle.sendStdin('after')
  await handle.closeStdin()
  assert.equal((await handle.wait()).stdout, 'after')
})

test('forks and snapshots copy files', async (t) => {
  const own = await create(t)
  await own.files.write('note', 'hello')
  const [fork] = await own.fork({ timeoutMs: 600_000 })
  assert.ok(fork instanceof Sandbox, String(fork))
  t.after(() => fork.kill())
  assert.equal(await fork.files.read('note'), 'hello')

  const { snapshotId } = await own.createSnapshot({ name: 'javascript' })
  assert.deepEqual((await own.listSnapshots().nextItems()).map((entry) => entry.snapshotId), [snapshotId])
  assert.equal(await (await create(t, snapshotId)).files.read('note'), 'hello')
  assert.ok(await Sandbox.deleteSnapshot(snapshotId))
})

test('a secret is made, updated and destroyed', async () => {
  const { secretId } = await Secret.create('javascript', 'first')
  assert.equal((await Secret.update(secretId, 'second')).version, 2)
  assert.ok(await Secret.destroy(secretId))
  assert.equal(await Secret.exists('javascript'), false)
})

test('a command has its user, folder and variables', async () => {
  const options = { user: 'root', cwd: '/etc', envs: { EXTRA: 'é' } }
  const result = await sandbox.commands.run('echo $USER $PWD $KEPT $EXTRA', options)
  assert.deepEqual([result.stdout, result.exitCode], ['root /etc yes é\n', 0])
})

test('output is streamed while the command runs', async () => {
  let [stdout, stderr] = ['', '']
  const handle = await sandbox.commands.run('echo out; echo err >&2; read -r code; exit $code', {
    background: true,
    stdin: true,
    onStdout: (text) => void (stdout += text),
    onStderr: (text) => void (stderr += text),
  })
  await eventually(() => stdout === 'out\n' && stderr === 'err\n')
  await handle.sendStdin('7\n')
  await assert.rejects(handle.wait(), exitsWith(7))
})

test('streamed input arrives before its stream ends', async () => {
  const handle = await sandbox.commands.run('exec cat', { background: true, stdin: true })
  const stream = sandbox.commands.streamInput(handle.pid)
  await stream.send('one ')
  await eventually(() => handle.stdout === 'one ')
  await stream.send(Buffer.from('two'))
  await stream.close()
  await handle.closeStdin()
  assert.equal((await handle.wait()).stdout, 'one two')
})

test('a command is listed and killed', async () => {
  const handle = await sandbox.commands.run('exec sleep 600', { background: true })
  assert.ok((await sandbox.commands.list()).some(({ pid }) => pid === handle.pid))
  assert.ok(await handle.kill())
  await assert.rejects(handle.wait(), exitsWith(-1))
})

test('a command times out', async () => {
  await assert.rejects(sandbox.commands.run('exec sleep 600', { timeoutMs: 1000 }), TimeoutError)
})

test('a terminal is used, resized, rejoined and killed', async () => {
  let screen = ''
  const options = { onData: (data) => void (screen += Buffer.from(data)), timeoutMs: 300_000 }
  const first = await sandbox.pty.create({ rows: 24, cols: 80, ...options })
  await sandbox.pty.sendInput(first.pid, Buffer.from('stty size\n'))
  await eventually(() => screen.includes('24 80'))
  await first.disconnect()

  const second = await sandbox.pty.connect(first.pid, options)
  await sandbox.pty.resize(first.pid, { rows: 50, cols: 132 })
  const stream = sandbox.pty.streamInput(first.pid)
  await stream.send('stty size\n')
  await stream.close()
  await eventually(() => screen.includes('50 132'))
  assert.ok(await sandbox.pty.kill(first.pid))
  await assert.rejects(second.wait(), exitsWith(-1))
})

for (const [kind, data, options] of [
  ['bytes', () => new Uint8Array(DATA), {}],
  ['a blob', () => new Blob([DATA]), { useOctetStream: true }],
  ['a stream', () => new Blob([DATA]).stream(), {}],
  ['a gzipped stream', () => new Blob([DATA]).stream(), { gzip: true }],
]) {
  test(`an upload of ${kind} arrives whole`, async () => {
    const path = `${await newFolder()}/data`
    assert.equal((await sandbox.files.write(path, data(), options)).path, path)
    assert.ok(DATA.equals(await sandbox.files.read(path, { format: 'bytes' })))
  })
}

for (const [format, gzip] of [['blob', false], ['stream', false], ['stream', true]]) {
  test(`a file is read as a ${format}${gzip ? ', gzipped' : ''}`, async () => {
    const { path } = await sandbox.files.write(`${await newFolder()}/data`, new Blob([DATA]))
    const body = await sandbox.files.read(path, { format, gzip })
    assert.ok(DATA.equals(await new Response(body).bytes()))
  })
}

test('an empty file is read as empty text', async () => {
  const { path } = await sandbox.files.write(`${await newFolder()}/empty`, '')
  assert.equal(await sandbox.files.read(path), '')
})

test('files are arranged', async () => {
  const folder = await newFolder()
  await sandbox.files.write(['a', 'b', 'deep/"é"'].map((name) => ({ path: `${folder}/${name}`, data: name })))
  await sandbox.files.rename(`${folder}/a`, `${folder}/c`)
  await sandbox.files.remove(`${folder}/b`)
  const names = (await sandbox.files.list(folder, { depth: 2 })).map(({ name }) => name)
  assert.deepEqual(names.sort(), ['"é"', 'c', 'deep'])
  const info = await sandbox.files.getInfo(`${folder}/c`)
  assert.deepEqual([info.size, info.owner], [1, 'user'])
  assert.equal(await sandbox.files.exists(`${folder}/a`), false)
  await assert.rejects(sandbox.files.read(`${folder}/a`), FileNotFoundError)
})

test('a recursive watch streams events', async () => {
  const folder = await newFolder()
  await sandbox.files.makeDir(`${folder}/inner`)
  const events = []
  const watch = await sandbox.files.watchDir(folder, (event) => void events.push(event), { recursive: true })
  await sandbox.files.write(`${folder}/inner/note`, 'hello')
  await eventually(() => events.some(({ type }) => type === FilesystemEventType.WRITE))
  await watch.stop()
  assert.deepEqual([events[0].name, events[0].type], ['inner/note', FilesystemEventType.CREATE])
})

test('signed URLs upload and download', async () => {
  const path = `${await newFolder()}/a note+é`
  const body = new FormData()
  body.append('file', new Blob(['hello']), 'ignored')
  assert.equal((await fetch(await sandbox.uploadUrl(path), { method: 'POST', body })).status, 200)
  const reply = await fetch(await sandbox.downloadUrl(path, { useSignatureExpiration: 3600 }))
  assert.equal(await reply.text(), 'hello')
})

test('a volume is written, mounted and read', async () => {
  const volume = await Volume.create('from-javascript')
  await volume.writeFile('/a/note', 'outside', { force: true })
  const mounted = await Sandbox.create({ ...LONG_TIMEOUTS, volumeMounts: { '/data': volume } })
  await mounted.commands.run('cp /data/a/note /data/copy')
  await mounted.kill()
  assert.equal(await volume.readFile('/copy'), 'outside')
  assert.deepEqual((await volume.list('/')).map((entry) => entry.name), ['a', 'copy'])
  assert.ok(await Volume.destroy(volume.volumeId))
})

test('what is not offered is named', async () => {
  await assert.rejects(Sandbox.create({ mcp: { time: {} } }), /501: .*mcp/i)
})
