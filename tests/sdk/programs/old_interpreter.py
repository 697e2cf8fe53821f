"""Runs under an e2b-code-interpreter from before 2.9, which always dials https://PORT-ID.DOMAIN."""

import socket
from importlib.metadata import version

from e2b_code_interpreter import Sandbox

assert version("e2b-code-interpreter").startswith("2.6.")

# Stands in for the wildcard DNS record, which systemd's resolvers give `localhost` and glibc alone does not.
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest: resolve("127.0.0.1" if host.endswith(".localhost") else host, *rest)

with Sandbox.create(timeout=600, request_timeout=300) as sandbox:
    assert sandbox.run_code("6 * 7").text == "42"
    assert sandbox.commands.run("echo hello").stdout == "hello\n"
