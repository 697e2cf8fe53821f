// Runs a Mastra agent in an E2B workspace: at first, after a stop, and after its sandbox was paused or killed from outside.

import { writeFileSync } from 'node:fs'

import { Agent } from '@mastra/core/agent'
import { Workspace } from '@mastra/core/workspace'
import { E2BSandbox } from '@mastra/e2b'
import { Sandbox } from 'e2b'

const usage = { inputTokens: 1, outputTokens: 1, totalTokens: 2 }

/** A model that asks for one command, and then ends. */
function scriptedModel(command) {
  const call = { toolCallId: 'call', toolName: 'mastra_workspace_execute_command', input: JSON.stringify({ command }) }
  const replies = [
    { content: [{ type: 'tool-call', ...call }], finishReason: 'tool-calls' },
    { content: [{ type: 'text', text: 'done' }], finishReason: 'stop' },
  ]
  return {
    specificationVersion: 'v2',
    provider: 'tests',
    modelId: 'scripted',
    supportedUrls: {},
    doGenerate: async () => ({ ...replies.shift(), usage, warnings: [] }),
  }
}

/** Returns what the tool told the model, and the sandbox that it used. */
async function runAgent(workspace, command) {
  const agent = new Agent({ id: 'worker', name: 'worker', instructions: 'Work.', model: scriptedModel(command), workspace })
  const { toolResults } = await agent.generate('Work.')
  return { output: toolResults[0]?.payload.result, id: workspace.sandbox.e2b.sandboxId }
}

function openWorkspace() {
  // Mastra's default template installs packages, and these guests have no network.
  return new Workspace({ sandbox: new E2BSandbox({ id: 'project', template: 'base', env: { GREETING: 'hello' } }) })
}

const report = {}
const first = openWorkspace()
await first.sandbox.writeFiles([{ path: '/home/user/plan.txt', content: 'draft' }])
report.first = await runAgent(first, 'echo $GREETING $(id -un) $(cat plan.txt) | tee notes.txt')
report.failure = await runAgent(first, 'echo broken >&2; exit 3')
await first.sandbox.stop()
report.stateWhenStopped = (await Sandbox.getInfo(report.first.id)).state

const second = openWorkspace()
report.reopened = await runAgent(second, 'cat notes.txt')
await Sandbox.pause(report.first.id)
report.afterPause = await runAgent(second, 'cat notes.txt')
await Sandbox.kill(report.first.id)
report.afterKill = await runAgent(second, 'echo $GREETING again')
await second.destroy()
writeFileSync('report.json', JSON.stringify(report))
