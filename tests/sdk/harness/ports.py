"""Loopback ports for the servers of one pytest run, while other runs go on beside it."""

import functools
import itertools
import socket

# Below the ephemeral ports, as some are first listened on minutes after they are chosen.
FIRST_PORT = 20000
END_PORT = 32000
BLOCK_SIZE = 200


def listen(port):
    """Returns None if the port is taken."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return None


def is_free(port):
    listener = listen(port)
    if listener is None:
        return False
    listener.close()
    return True


class Block:
    """A range of ports. Holding its first port open keeps other runs out of it."""

    def __init__(self):
        for first in range(FIRST_PORT, END_PORT, BLOCK_SIZE):
            self.lock = listen(first)
            if self.lock is not None:
                self.unused = iter(range(first + 1, first + BLOCK_SIZE))
                return
        raise AssertionError("every block of ports is taken")


@functools.cache
def own_block():
    return Block()


def free_ports(count):
    ports = list(itertools.islice(filter(is_free, own_block().unused), count))
    assert len(ports) == count, "this run has used up its block of ports"
    return ports
