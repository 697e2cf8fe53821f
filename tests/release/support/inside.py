"""Runs on the KVM host: starts one daemon after another on the same data folder.

usage: inside.py SERVE_ARGS...

Each line of stdin is the path of a `sandboxd`. Once that daemon serves, this prints `serving` and the administrator's
key. SIGTERM is passed on to the daemon. Once the daemon has ended, this prints `exited` and its status.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# On the emulated host this is a disk of its own, which is much faster than the shared files.
DATA_DIR = Path(os.environ["TMPDIR"]) / "data"


def serve(sandboxd: str) -> None:
    url_file = DATA_DIR / "url"
    url_file.unlink(missing_ok=True)
    command = [sandboxd, "serve", "--data-dir", str(DATA_DIR), *sys.argv[1:]]
    daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    signal.signal(signal.SIGTERM, lambda *_: daemon.terminate())
    while daemon.poll() is None and not url_file.exists():
        time.sleep(0.25)
    if url_file.exists():
        print("serving", (DATA_DIR / "api-key").read_text().strip(), flush=True)
    print("exited", daemon.wait(), flush=True)


if __name__ == "__main__":
    for line in sys.stdin:
        serve(line.removesuffix("\n"))
