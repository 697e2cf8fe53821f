"""The CLI, run as an account that is not root, with a cache of its own."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness.caches import add_template, copy_kernels
from harness.certificates import make_certificates
from harness.images import LOGIN
from harness.ports import free_ports
from harness.waiting import eventually

NOBODY = 65534


class Cli:
    def __init__(self, home, registry):
        self.home = home
        # Where commands run.
        self.dir = home
        self.cache = home / "cache"
        copy_kernels(self.cache)
        (self.cache / "templates").mkdir(exist_ok=True)
        for program in ("sandboxd", "emulated-host"):
            shutil.copy(shutil.which(program), home)
        (home / ".docker").mkdir()
        login = {"auth": base64.b64encode(":".join(LOGIN).encode()).decode()}
        (home / ".docker/config.json").write_text(json.dumps({"auths": {registry: login}}))
        self.variables = {"HOME": str(home), "PATH": f"{home}:/usr/bin:/bin", "SANDBOXD_CACHE_DIR": str(self.cache)}
        self.account = {}
        if os.geteuid() == 0:
            subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", home], check=True)
            kvm = os.stat("/dev/kvm") if os.path.exists("/dev/kvm") else None
            is_open = bool(kvm and kvm.st_mode & 0o060)
            self.account = {"user": NOBODY, "group": NOBODY, "extra_groups": [kvm.st_gid] if is_open else []}
            self.variables["SANDBOXD_ACCEL"] = "auto" if is_open else "emulated"

    def start(self, *arguments, **variables):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [self.home / "sandboxd", *arguments]
        variables = {**self.variables, **variables}
        return subprocess.Popen(command, cwd=self.dir, env=variables, errors="replace", **pipes, **self.account)

    def __call__(self, *arguments, code=0, **variables):
        """Runs a command that must exit with `code`, and returns its stdout and its stderr."""
        with self.start(*arguments, **variables) as process:
            stdout, stderr = process.communicate()
        assert process.returncode == code, stderr
        return stdout, stderr

    def shell(self, script):
        """Runs a script that must succeed, as the same account, and returns its stdout."""
        options = {"cwd": self.dir, "env": self.variables, "stdin": subprocess.DEVNULL, "text": True, **self.account}
        return subprocess.check_output(["bash", "-eo", "pipefail", "-c", script], **options)

    @contextmanager
    def daemon(self, *flags, **variables):
        """Runs a daemon that the other commands find. Yields its URL. No sandbox outlives it."""
        [port] = free_ports(1)
        own = ["--listen", f"127.0.0.1:{port}", "--default-memory", "128", "--log-level", "warn"]
        accel = self.variables.get("SANDBOXD_ACCEL", "auto")
        with self.start("serve", *flags, *own, "--orphan-timeout", "0", SANDBOXD_ACCEL=accel, **variables) as process:
            try:

                def answers():
                    assert process.poll() is None, process.stderr.read()
                    return self.shell("sandboxd ls 2>/dev/null || :")

                eventually(answers, "the daemon to answer", seconds=1800)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()


@contextmanager
def own_cli(*templates):
    """A CLI with these built-in templates, and the mock's certificates in its home."""
    with tempfile.TemporaryDirectory() as home:
        make_certificates(home)
        cli = Cli(Path(home), "example.com")
        for name in templates:
            add_template(cli.cache, name)
        yield cli
