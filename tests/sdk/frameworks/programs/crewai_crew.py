"""Has a crew of one agent make some tool calls, and reports what each tool gave back.

usage: crewai_crew.py SANDBOX_ID CALLS

The file tool works in that sandbox, and the other tools make their own. CALLS is JSON: [[TOOL, ARGUMENTS], ...].
"""

import json
import socket
import sys
from pathlib import Path

from crewai import Agent, BaseLLM, Crew, Task
from crewai.hooks import register_after_tool_call_hook
from crewai_tools import E2BExecTool, E2BFileTool, E2BPythonTool


class ScriptedModel(BaseLLM):
    replies: list[str]

    def call(self, *_, **__):
        return self.replies.pop(0)


def resolve_names_below_localhost():
    """Does what systemd's resolvers do, and glibc alone does not."""
    resolve = socket.getaddrinfo
    socket.getaddrinfo = lambda host, *rest: resolve("127.0.0.1" if host.endswith(".localhost") else host, *rest)


def main():
    resolve_names_below_localhost()
    sandbox_id, calls = sys.argv[1:]
    tools = {
        "exec": E2BExecTool(envs={"GREETING": "hello"}),
        "files": E2BFileTool(sandbox_id=sandbox_id),
        "python": E2BPythonTool(persistent=True),
    }
    replies = [
        f"Thought: I need a tool.\nAction: {tools[tool].name}\nAction Input: {json.dumps(arguments)}"
        for tool, arguments in json.loads(calls)
    ]
    model = ScriptedModel(model="scripted", replies=[*replies, "Thought: That is all.\nFinal Answer: done"])
    results = []
    register_after_tool_call_hook(lambda call: results.append(call.tool_result))
    agent = Agent(role="worker", goal="Work.", backstory="None.", llm=model, tools=list(tools.values()))
    Crew(agents=[agent], tasks=[Task(description="Work.", expected_output="done", agent=agent)]).kickoff()
    Path("report.json").write_text(json.dumps(results))


main()
