"""A coding agent's loop: clone, test, try three fixes in forks, and keep the one that passes.

usage: coding_agent.py, after `eval "$(sandboxd env)"`. It makes its own repository to clone.
"""

import shlex
from concurrent.futures import ThreadPoolExecutor

from e2b import CommandExitException, Sandbox

PROJECT = {
    "stats.py": "def mean(values):\n    return sum(values) / (len(values) + 1)\n",
    "check.py": "from stats import mean\n\nassert mean([1, 2]) == 1.5\n",
}
# A model would write these.
FIXES = ["s/+ 1/- 1/", "s/ + 1//", "s| / | // |"]


def passes(sandbox: Sandbox, fix: str = "") -> bool:
    try:
        sandbox.commands.run(f"sed -i {shlex.quote(fix)} stats.py && python -B check.py", cwd="project")
    except CommandExitException:
        return False
    return True


with Sandbox.create() as sandbox:
    for name, text in PROJECT.items():
        sandbox.files.write(f"origin/{name}", text)
    commit = "git -c user.name=Agent -c user.email=agent@example.com commit -qm Start"
    sandbox.commands.run(f"git init -q && git add . && {commit}", cwd="origin")
    sandbox.commands.run("git clone -q origin project")
    print("before:", "passes" if passes(sandbox) else "fails")

    forks = [fork for fork in sandbox.fork(count=len(FIXES), timeout=300) if isinstance(fork, Sandbox)]
    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(passes, forks, FIXES))

for fork, fix, passed in zip(forks, FIXES, verdicts, strict=True):
    print(f"{fix}:", "passes" if passed else "fails")
    if passed:
        print(fork.commands.run("git diff --unified=0", cwd="project").stdout)
    fork.kill()
