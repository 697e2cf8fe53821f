"""Evaluates one sample with Inspect, in the E2B sandbox that compose.yaml describes."""

import json
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

MODEL = "mockllm/model"
COMMANDS = [
    "echo $(id -un) $PWD $GREETING $(cat set-up.txt)",
    "echo broken >&2; exit 3",
    "echo $(($(cat number.txt) * 2)) >answer.txt",
]


async def name_of_error(call):
    try:
        await call
    except OSError as error:
        return type(error).__name__
    return None


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(state, target):
        answer = await sandbox().read_file("answer.txt")
        piped = await sandbox().exec(["tr", "a-z", "A-Z"], input="piped")
        details = {
            "piped": piped.stdout,
            "missing": await name_of_error(sandbox().read_file("missing")),
            "directory": await name_of_error(sandbox().read_file("/etc")),
            "slow": await name_of_error(sandbox().exec(["sleep", "600"], timeout=1, timeout_retry=False)),
        }
        return Score(value=CORRECT if answer.strip() == target.text else INCORRECT, metadata=details)

    return score


def scripted_model():
    replies = [ModelOutput.for_tool_call(MODEL, "bash", {"command": command}) for command in COMMANDS]
    replies.append(ModelOutput.from_content(MODEL, "done"))
    for reply in replies:
        # Inspect would download a tokenizer to count them.
        reply.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return get_model(MODEL, custom_outputs=replies)


def main():
    sample = Sample("Double the number.", target="42", files={"number.txt": "21"}, setup="echo ready >set-up.txt")
    task = Task([sample], solver=[use_tools(bash()), generate()], scorer=answer_file(), sandbox=("e2b", "compose.yaml"))
    [log] = eval(task, model=scripted_model(), display="plain")
    assert log.status == "success", log.error.traceback
    [result] = log.samples
    score = result.scores["answer_file"]
    outputs = [message.text for message in result.messages if message.role == "tool"]
    Path("report.json").write_text(json.dumps({"outputs": outputs, "score": score.value, "details": score.metadata}))


main()
