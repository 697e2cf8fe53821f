"""Makes OCI layouts, and pushes them to the registry."""

import gzip
import hashlib
import io
import json
import subprocess
import tarfile

LOGIN = ("builder", "s3cret")
HTPASSWD = "builder:$2y$04$NKeW1X6tYFFEgHJ42n3Wm.bDDk0X2p0NbMd6Ch39AqbkkZcGUXQty\n"
KINDS = {
    "file": tarfile.REGTYPE,
    "dir": tarfile.DIRTYPE,
    "symlink": tarfile.SYMTYPE,
    "link": tarfile.LNKTYPE,
    "fifo": tarfile.FIFOTYPE,
    "char": tarfile.CHRTYPE,
    "block": tarfile.BLKTYPE,
}


def entry(kind, name, content=b"", xattrs=None, **fields):
    """`content` is a file's bytes, or a link's target."""
    info = tarfile.TarInfo(name)
    info.type = KINDS[kind]
    info.mode = 0o755
    info.mtime = 1_700_000_000
    info.pax_headers = {f"SCHILY.xattr.{name}": value for name, value in (xattrs or {}).items()}
    if kind.endswith("link"):
        info.linkname = content
    else:
        info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, io.BytesIO(content) if info.size else None


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def write_layout(folder, layers, config):
    """Writes an OCI layout with one image, tagged v1, and returns that image's name."""
    (folder / "blobs/sha256").mkdir(parents=True)

    def add(kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (folder / "blobs" / digest(data).replace(":", "/")).write_bytes(data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data)}

    def pack(entries):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for info, content in entries:
                archive.addfile(info, content)
        return buffer.getvalue()

    archives = [pack(layer) for layer in layers]
    rootfs = {"type": "layers", "diff_ids": [digest(archive) for archive in archives]}
    manifest = {
        "schemaVersion": 2,
        "config": add("config.v1+json", {"os": "linux", "architecture": "amd64", "config": config, "rootfs": rootfs}),
        "layers": [add("layer.v1.tar+gzip", gzip.compress(archive, 1)) for archive in archives],
    }
    tagged = {**add("manifest.v1+json", manifest), "annotations": {"org.opencontainers.image.ref.name": "v1"}}
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [tagged]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{folder}:v1"


def copy(source, destination, *options):
    subprocess.run(["skopeo", "--insecure-policy", "copy", "--quiet", *options, source, destination], check=True)


def push(layout, name, *options):
    copy(layout, f"docker://{name}", "--dest-tls-verify=false", f"--dest-creds={':'.join(LOGIN)}", *options)
    return name


def busybox_applets():
    listed = subprocess.run(["busybox", "--list"], capture_output=True, text=True, check=True).stdout.split()
    return [name for name in listed if name != "busybox"]


def busybox_layer():
    """A system with a shell and no bash."""
    with open("/bin/busybox", "rb") as program:
        return [
            entry("file", "bin/busybox", program.read()),
            *(entry("symlink", f"bin/{name}", "busybox") for name in busybox_applets()),
            entry("file", "etc/passwd", b"root:x:0:0::/root:/bin/sh\ntaken:x:1000:1000::/:/bin/sh\n", mode=0o644),
            entry("file", "etc/group", b"root:x:0:\n", mode=0o644),
            entry("dir", "tmp", mode=0o1777),
        ]
