"""same_as_disk.py SEED STEPS MOUNT DISK: does the same random file operations in two directories that start out alike.

Fails at the first operation whose results differ, or if the two trees differ at the end.
"""

import errno
import mmap
import os
import random
import stat
import sys

NAMES = [b"a", b"b", b"c", b"caf\xe9", b"d e\n"]
OPEN_FLAGS = [
    os.O_RDONLY,
    os.O_RDWR,
    os.O_RDWR | os.O_CREAT,
    os.O_RDWR | os.O_CREAT,
    os.O_RDWR | os.O_CREAT | os.O_EXCL,
    os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    os.O_RDWR | os.O_CREAT | os.O_APPEND,
]
SLOTS = 4


def describe(found):
    if stat.S_ISDIR(found.st_mode):
        return found.st_mode
    return found.st_mode, found.st_size, found.st_nlink, found.st_uid


class Side:
    def __init__(self, top):
        self.top = os.open(top, os.O_RDONLY)
        self.files = {}

    def open(self, slot, path, flags):
        opened = os.open(path, flags, 0o640, dir_fd=self.top)
        self.close(slot)
        if stat.S_ISREG(os.fstat(opened).st_mode):
            self.files[slot] = opened
        else:
            os.close(opened)

    def close(self, slot):
        if slot in self.files:
            os.close(self.files.pop(slot))

    def write(self, slot, offset, data):
        return os.pwrite(self.files.get(slot, -1), data, offset)

    def read(self, slot, offset, data):
        return os.pread(self.files.get(slot, -1), len(data), offset)

    def truncate(self, slot, offset, _data):
        os.ftruncate(self.files.get(slot, -1), offset)

    def write_mapped(self, slot, offset, data):
        size = os.fstat(self.files.get(slot, -1)).st_size
        if size == 0:
            return None
        with mmap.mmap(self.files[slot], size) as mapped:
            start = offset % size
            part = data[: size - start]
            before = mapped[start : start + len(part)]
            mapped[start : start + len(part)] = part
            return before

    def fstat(self, slot):
        return describe(os.fstat(self.files.get(slot, -1)))

    def stat(self, path):
        return describe(os.lstat(path, dir_fd=self.top))

    def list(self, path):
        opened = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.top)
        try:
            return sorted((os.fsencode(entry.name), entry.is_symlink()) for entry in os.scandir(opened))
        finally:
            os.close(opened)

    def mkdir(self, path):
        os.mkdir(path, 0o750, dir_fd=self.top)

    def rmdir(self, path):
        os.rmdir(path, dir_fd=self.top)

    def unlink(self, path):
        os.unlink(path, dir_fd=self.top)

    def rename(self, path, other):
        os.rename(path, other, src_dir_fd=self.top, dst_dir_fd=self.top)

    def link(self, path, other):
        os.link(path, other, src_dir_fd=self.top, dst_dir_fd=self.top, follow_symlinks=False)

    def symlink(self, path, other):
        os.symlink(other, path, dir_fd=self.top)

    def chmod(self, path, mode):
        os.chmod(path, mode, dir_fd=self.top)

    def set_time(self, path, nanos):
        os.utime(path, ns=(nanos, nanos), dir_fd=self.top, follow_symlinks=False)
        return os.lstat(path, dir_fd=self.top).st_mtime_ns

    def tree(self, path=b"."):
        found = os.lstat(path, dir_fd=self.top)
        if stat.S_ISDIR(found.st_mode):
            return {name: (self.stat(path + b"/" + name), self.tree(path + b"/" + name)) for name, _ in self.list(path)}
        if stat.S_ISLNK(found.st_mode):
            return os.readlink(path, dir_fd=self.top)
        with open(os.open(path, os.O_RDONLY, dir_fd=self.top), "rb") as file:
            return file.read()


def random_step(rng):
    def path():
        return b"/".join(rng.choices(NAMES, k=rng.choice([1, 1, 2, 2, 3])))

    slot = rng.randrange(SLOTS)
    transfer = (slot, rng.choice([0, 100, 4095, 70_000]), rng.randbytes(rng.choice([1, 50, 5000])))
    steps = [("open", slot, path(), rng.choice(OPEN_FLAGS)) for _ in range(4)]
    steps += [(name, *transfer) for name in ["write", "write", "read", "truncate", "write_mapped"]]
    steps += [(name, slot) for name in ["close", "fstat"]]
    steps += [(name, path()) for name in ["stat", "list", "mkdir", "mkdir", "rmdir", "unlink", "unlink"]]
    steps += [(name, path(), path()) for name in ["rename", "rename", "link", "symlink"]]
    steps += [("chmod", path(), rng.choice([0o700, 0o755, 0o777])), ("set_time", path(), rng.randrange(2 * 10**18))]
    return rng.choice(steps)


def outcome(side, name, *arguments):
    try:
        return getattr(side, name)(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def main():
    seed, steps, *tops = sys.argv[1:]
    rng = random.Random(int(seed))
    mount, disk = map(Side, tops)
    successes = 0
    for number in range(int(steps)):
        step = random_step(rng)
        got, expected = outcome(mount, *step), outcome(disk, *step)
        assert got == expected, f"step {number}, {step!r:.200}: {got!r:.200} in place of {expected!r:.200}"
        successes += not isinstance(expected, str)
    assert successes > int(steps) // 5, successes
    assert mount.tree() == disk.tree()


main()
