"""forge.py PORT_INDEX HEX...: as root, takes a mount's connection from the agent, and sends each frame on it.

Prints each answer in hex. PORT_INDEX counts the mounts in the order that they were made.
"""

import ctypes
import os
import socket
import sys

PIDFD_GETFD = 438


def connections():
    agent = os.pidfd_open(1)
    for name in os.listdir("/proc/1/fd"):
        taken = ctypes.CDLL(None).syscall(PIDFD_GETFD, agent, int(name), 0)
        try:
            connection = socket.socket(fileno=taken)
            yield connection.getpeername()[1], connection
        except (OSError, ValueError):
            continue


by_port = dict(connections())
server = by_port[sorted(by_port)[int(sys.argv[1])]]
for frame in sys.argv[2:]:
    server.sendall(bytes.fromhex(frame))
    length = int.from_bytes(server.recv(4, socket.MSG_WAITALL), "little")
    print(server.recv(length, socket.MSG_WAITALL).hex())
