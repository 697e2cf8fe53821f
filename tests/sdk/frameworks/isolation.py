"""The one way to run a framework: where only loopback exists, as some report their use by default."""

import json
import os
import subprocess
from pathlib import Path

from harness import ENVIRONMENTS

PROGRAMS = Path(__file__).resolve().parent / "programs"
NODE_MODULES = ENVIRONMENTS / "framework-javascript/node_modules"
NO_REPORTS = {
    "ANONYMIZED_TELEMETRY": "false",  # Chroma, which CrewAI imports
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "HARBOR_TELEMETRY": "off",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Harbor would download it
    "MASTRA_TELEMETRY_DISABLED": "1",
    "NO_UPDATE_NOTIFIER": "1",  # E2B's command line
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


def program_of(framework, name="python"):
    return ENVIRONMENTS / f"framework-{framework}/bin" / name


class Isolated:
    """Runs commands that can reach the server alone. They get no variable of ours, and `folder` as their home."""

    def __init__(self, server, folder):
        self.folder = folder
        python = ENVIRONMENTS / "python-3.12/bin/python"
        assert python.exists(), "run scripts/framework-tools.sh first"
        self._wrapper = [python, "-I", PROGRAMS / "loopback_only.py", str(server.port)]
        self.variables = {
            # Only root has `ip` on its path everywhere.
            "PATH": f"{os.environ['PATH']}:/usr/sbin",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "NO_COLOR": "1",
            **server.variables(),
            **NO_REPORTS,
        }

    def start(self, *command, **streams):
        return subprocess.Popen([*self._wrapper, *command], cwd=self.folder, env=self.variables, text=True, **streams)

    def run(self, *command):
        """Returns the output of a command that must succeed. Its errors are shown if the test fails."""
        with self.start(*command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            try:
                output, _ = process.communicate()
            finally:
                process.kill()
        assert process.returncode == 0, output
        return output

    def report(self, *command):
        """Runs one of our programs, and returns the JSON that it leaves in report.json."""
        print(self.run(*command))
        return json.loads((self.folder / "report.json").read_text())

    def write(self, files):
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
