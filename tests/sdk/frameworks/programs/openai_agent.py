"""Runs a sandbox agent of OpenAI's Agents SDK, closes its session, resumes it, and runs a second agent there.

usage: openai_agent.py OPTIONS

OPTIONS is JSON, for E2BSandboxClientOptions.
"""

import asyncio
import json
import re
import sys
from pathlib import Path

from agents import RunConfig, Runner, ToolCallOutputItem
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

PATCH = "*** Begin Patch\n*** Update File: notes/plan.txt\n@@\n-draft\n+final\n*** End Patch\n"
LONGEST_WAIT_MS = 30_000


def shell(call_id, command, **options):
    arguments = {"cmd": command, "yield_time_ms": LONGEST_WAIT_MS, **options}
    return [function_call("exec_command", arguments, call_id=call_id)]


def answer_the_prompt(call):
    """Types into the terminal that the last step opened, and then ends its shell."""
    session_id = int(re.search(r"session ID (\d+)", call.input[-1]["output"])[1])
    arguments = {"session_id": session_id, "chars": "21\nexit\n", "yield_time_ms": LONGEST_WAIT_MS}
    return [function_call("write_stdin", arguments, call_id="typed")]


FIRST_STEPS = [
    shell("read", "echo $(id -un) $PWD $GREETING $(cat notes/plan.txt); touch ~/outside"),
    [ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="patch", input=PATCH)],
    shell("failure", "echo broken >&2; exit 3"),
    shell("terminal", "read number; echo twice is $((number * 2))", tty=True, yield_time_ms=250),
    ModelStep(responder=answer_the_prompt),
]
SECOND_STEPS = [shell("resumed", "cat notes/plan.txt; ls ~")]


async def run_agent(session, steps):
    """Returns each tool call's output, by the call's id."""
    agent = SandboxAgent(name="worker", model=ScriptedModel([*steps, [assistant_message("done")]]))
    async with session:
        result = await Runner.run(agent, "Work.", run_config=RunConfig(sandbox=SandboxRunConfig(session=session)))
    return {item.raw_item["call_id"]: item.output for item in result.new_items if isinstance(item, ToolCallOutputItem)}


async def work_and_resume():
    client = E2BSandboxClient()
    first = await client.create(
        manifest=Manifest(entries={"notes/plan.txt": File(content=b"draft\n")}),
        snapshot=LocalSnapshotSpec(base_path=Path.cwd() / "snapshots"),
        options=E2BSandboxClientOptions(sandbox_type="e2b", envs={"GREETING": "hello"}, **json.loads(sys.argv[1])),
    )
    report = await run_agent(first, FIRST_STEPS)
    report["first_id"] = first.state.sandbox_id
    second = await client.resume(first.state)
    report |= await run_agent(second, SECOND_STEPS)
    report["second_id"] = second.state.sandbox_id
    return report


Path("report.json").write_text(json.dumps(asyncio.run(work_and_resume())))
