"""Caches of a test's own, with the kernels of the real one."""

import re
import shutil
import subprocess
from pathlib import Path

from harness.images import busybox_applets

PYTHON = Path("/usr/bin/python3").resolve()


def copy_kernels(cache):
    prepared = subprocess.run(["sandboxd", "prepare"], capture_output=True, text=True, check=True)
    kernel = Path(prepared.stdout.splitlines()[0])
    shutil.copytree(kernel.parent, cache / "kernel" / kernel.parent.name)
    if (emulator := kernel.parents[2] / "emulator").exists():
        shutil.copytree(emulator, cache / "emulator")


def add_template(cache, name):
    prepared = subprocess.run(["sandboxd", "prepare", name], capture_output=True, text=True, check=True)
    disk = Path(prepared.stdout.splitlines()[1])
    try:
        (cache / "templates" / disk.name).hardlink_to(disk)
    except OSError:
        subprocess.run(["cp", "--sparse=always", disk, cache / "templates"], check=True)


def add_small_base(cache):
    """A `base` of this host's bash, Python and busybox, as sending the real one takes minutes under emulation."""
    root = cache / "root"
    library = Path("/usr/lib") / PYTHON.name
    for folder in ["bin", "dev", "etc/ssl/certs", "home/user", "proc", "run", "sys", "tmp", "usr/bin"]:
        (root / folder).mkdir(parents=True)
    shutil.copytree(library, root / library.relative_to("/"), ignore=shutil.ignore_patterns("config-*", "test"))
    listing = subprocess.run(["ldd", "/bin/bash", PYTHON], capture_output=True, text=True, check=True).stdout
    for path in map(Path, {"/bin/busybox", *re.findall(r"/[^\s:]+", listing)}):
        (root / path.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))
    (root / "usr/bin/python3").symlink_to(PYTHON.name)
    for name in busybox_applets():
        (root / "bin" / name).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/bash\nuser:x:1000:1000::/home/user:/bin/bash\n")
    (root / "etc/group").write_text("root:x:0:\nuser:x:1000:\n")
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)
    for folder in ["home/user", "tmp"]:
        (root / folder).chmod(0o1777)
    (cache / "templates").mkdir()
    disk = cache / "templates/base-imported.ext4"
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d", root, disk, "128M"], check=True)
    shutil.rmtree(root)
