"""Runs on the KVM host: starts an HTTPS and SOCKS5 mock and an OCI registry, then becomes `sandboxd serve`.

usage: inside.py CERTIFICATES MOCK_PORT REGISTRY_ADDRESS CACHED_TEMPLATE SERVE_ARGS...

REGISTRY_ADDRESS and CACHED_TEMPLATE may be empty. Every import costs time under emulation, hence no http.server.
"""

import os
import socket
import sys

SOCKS_VERSION = b"\5"
SOCKS_LOGIN = b"\1\6tenant\6s3cret"


def answer(context, connection):
    """Echoes the request's head in hex, in which the gateway cannot mask a secret."""
    connection.settimeout(120)
    try:
        if connection.recv(1, socket.MSG_PEEK) == SOCKS_VERSION:
            with connection:
                connection.recv(1)
                return proxy(connection)
        with context.wrap_socket(connection, server_side=True) as stream:
            head = stream.recv(1)
            if head == SOCKS_VERSION:
                return proxy(stream)
            with stream.makefile("rb") as lines:
                while (line := lines.readline()).strip():
                    head += line
            body = head.hex().encode()
            stream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s" % (len(body), body))
    except OSError as error:
        print(f"mock: {error}", file=sys.stderr)


def proxy(client):
    """A SOCKS5 proxy that wants a login, and leads to this mock whatever it is asked for."""
    import select

    client.recv(99)
    client.sendall(b"\5\2")
    if client.recv(999) != SOCKS_LOGIN:
        return client.sendall(b"\1\1")
    client.sendall(b"\1\0")
    client.recv(999)
    client.sendall(b"\5\0\0\1" + bytes(6))
    with socket.create_connection(client.getsockname()) as server:
        while True:
            [source, *_], _, _ = select.select([client, server], [], [])
            if not (data := source.recv(1 << 16)):
                return None
            (server if source is client else client).sendall(data)


def serve_mock(listener, certificates, parent):
    import ssl
    import threading

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{certificates}/mock.pem", f"{certificates}/mock.key")
    # The server ends by SIGKILL, so nothing tells the mock to stop.
    listener.settimeout(1)
    while os.getppid() == parent:
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            continue
        threading.Thread(target=answer, args=(context, connection), daemon=True).start()


def start_registry(address, folder):
    path = f"{os.environ['TMPDIR']}/registry"
    with open(f"{path}.yml", "w") as config:
        config.write(f"""version: 0.1
log: {{level: error, accesslog: {{disabled: true}}}}
storage: {{filesystem: {{rootdirectory: "{path}"}}}}
http: {{addr: "{address}"}}
auth: {{htpasswd: {{realm: tests, path: "{folder}/htpasswd"}}}}
""")
    return os.spawnlp(os.P_NOWAIT, "docker-registry", "docker-registry", "serve", f"{path}.yml")


def copy_cached_snapshot(template, data):
    """Gives the data directory the cache's newest snapshot of a template, and the authority that it trusts.

    `sandboxd run` takes that snapshot if the cache lacks it. The daemon discards one that does not fit.
    """
    script = """
        sandboxd run --accel kvm --template "$1" -- true
        cache=${SANDBOXD_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/sandboxd}
        newest=$(ls -t "$cache/snapshots/$1" | grep -v '[.]' | head -n 1)
        source=$cache/snapshots/$1/${newest:?}
        copy=$2/templates/$1/$newest
        mkdir -p "$copy"
        cp -R "$cache/authority" "$2"
        # The image is a sparse file of 64 GiB, all of which a copy would read.
        for file in "$source"/*; do
            case $file in
                *-image) ln -s "$file" "$copy" ;;
                *) cp "$file" "$copy" ;;
            esac
        done
    """
    status = os.spawnlp(os.P_WAIT, "sh", "sh", "-ec", script, "sh", template, data)
    if status != 0:
        sys.exit(f"cannot copy the cache's snapshot of {template}: status {status}")


def main():
    certificates, mock_port, registry, cached_template, *options = sys.argv[1:]
    data = f"{os.environ['TMPDIR']}/data"
    # On real KVM, a new snapshot takes only seconds.
    if cached_template and "SANDBOXD_EMULATED" in os.environ:
        copy_cached_snapshot(cached_template, data)
    listener = socket.create_server(("127.0.0.1", int(mock_port)))
    parent = os.getpid()
    if os.fork() == 0:
        pid = start_registry(registry, certificates) if registry else None
        serve_mock(listener, certificates, parent)
        if pid:
            os.kill(pid, 9)
    else:
        os.execvp("sandboxd", ["sandboxd", "serve", "--data-dir", data, *options])


if __name__ == "__main__":
    main()
