"""Runs as root in a guest, whose only ways out are the gateway and the vsock device under test."""

import contextlib
import ctypes
import itertools
import os
import socket
import sys
import time

GATEWAY = "198.19.0.1"
AGENT_PORT = 1024
PIDFD_GETFD = 438


def vsock():
    held = []
    for port in itertools.cycle(range(1000, 1100)):
        call = socket.socket(socket.AF_VSOCK)
        call.setblocking(False)
        with contextlib.suppress(OSError):
            call.connect_ex((2, port))
            call.send(bytes(65536))
        held = [*held[-900:], call]


def frames():
    card = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    card.bind(("eth0", 0))
    for size in itertools.cycle([20, 60, 1500, 60000]):
        with contextlib.suppress(OSError):
            card.send(bytes(12) + b"\x08\x00\x45" + os.urandom(size))


def names():
    asker = socket.socket(type=socket.SOCK_DGRAM)
    held = []
    for number in itertools.count():
        question = b"\x3f%063d\x04test\0\0\1\0\1" % number
        asker.sendto(b"\0\1\1\0\0\1" + bytes(6) + question, (GATEWAY, 53))
        call = socket.socket()
        call.setblocking(False)
        call.connect_ex((GATEWAY, 1 + number % 60000))
        held = [*held[-900:], call]


def stop_the_agent():
    print(flush=True)
    # The line must get out first. Nor is this process to be frozen with the commands.
    time.sleep(3)
    os.mkdir("/sys/fs/cgroup/cell")
    for path, text in [("cgroup.procs", "0"), ("cell/cgroup.procs", "1"), ("cell/cgroup.freeze", "1")]:
        with open(f"/sys/fs/cgroup/{path}", "w") as file:
            file.write(text)


def silent():
    stop_the_agent()
    time.sleep(9999)


def lying():
    agent = os.pidfd_open(1)
    call = ctypes.CDLL(None).syscall
    for number in os.listdir("/proc/1/fd"):
        with contextlib.suppress(OSError):
            taken = socket.socket(fileno=max(call(PIDFD_GETFD, agent, int(number), 0), 0))
            if taken.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                listener = taken
    stop_the_agent()

    def message(payload):
        return b"\1\0" + len(payload).to_bytes(4, "little") + payload

    failure = message(b"\1\x80\x80\x20" + b"\x1b[2J" * (1 << 17))
    lies = [
        b"\1\0\xff\xff\xff\xff",
        b"\x09" * 64,
        b"\1\2\1\0\0\0x" * 9999,
        failure,
        message(b"\x08\xff\xff\xff\xff\x0f"),
        b"\1",
    ]
    for lie in itertools.cycle(lies):
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            caller.recv(4096)
            caller.sendall(lie)


def killed():
    print(flush=True)
    time.sleep(3)
    with open("/proc/1/maps") as maps, open("/proc/1/mem", "wb", 0) as memory:
        start, end = (int(it, 16) for it in next(line for line in maps if "r-xp" in line).split()[0].split("-"))
        memory.seek(start)
        memory.write(b"\xf4" * (end - start))
    # An orphan's end wakes it.
    os.system("true &")


def look(port):
    # Only here, as every import delays the other attacks under emulation.
    import threading

    def answers(family, address):
        with contextlib.suppress(OSError), socket.socket(family) as call:
            call.settimeout(20)
            call.connect(address)
            call.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            return address[1] == 8000 or call.recv(1)

    ports = [int(port), 8000, 22]
    hosts = ["daemon.test", GATEWAY, "198.19.0.2", "198.19.0.6", "127.0.0.1"]
    places = [(socket.AF_INET, it) for it in itertools.product(hosts, ports)]
    places += [(socket.AF_VSOCK, it) for it in itertools.product(range(8), [*ports[:2], AGENT_PORT, AGENT_PORT + 1])]
    results = {}

    def probe(family, address):
        results[address] = answers(family, address)

    # All at once, as most of them wait for a timeout.
    threads = [threading.Thread(target=probe, args=place) for place in places]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(f"tried {len(results)}, and found {[address for address in results if results[address]]}", flush=True)


globals()[sys.argv[1]](*sys.argv[2:])
