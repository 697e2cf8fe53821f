"""Runs a command in a new network namespace. It has only loopback, where one port leads to the same port outside.

usage: loopback_only.py PORT COMMAND...

It needs Python 3.12, and no root. The namespace's listener goes over a Unix socket to a process that stays outside.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path


def copy(source, destination):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_WR)


def relay(client, address):
    with client, socket.create_connection(address) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = threading.Thread(target=copy, args=(client, server), daemon=True)
        requests.start()
        copy(server, client)
        requests.join()


def bridge(channel, address):
    """Relays the connections of the listener that comes over `channel`, until the command's end closes that socket."""
    _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not descriptors:
        return
    listener = socket.socket(fileno=descriptors[0])
    while True:
        readable, _, _ = select.select([listener, channel], [], [])
        if channel in readable:
            return
        client, _ = listener.accept()
        threading.Thread(target=relay, args=(client, address), daemon=True).start()


def enter_namespace():
    user = os.geteuid()
    group = os.getegid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], f"the namespace has more than loopback: {interfaces}"


def main():
    port, *command = sys.argv[1:]
    address = ("127.0.0.1", int(port))
    inside, outside = socket.socketpair()
    if os.fork() == 0:
        inside.close()
        bridge(outside, address)
        return
    enter_namespace()
    listener = socket.create_server(address)
    socket.send_fds(inside, [b"."], [listener.fileno()])
    inside.set_inheritable(True)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
