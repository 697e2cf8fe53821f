"""Runs on the KVM host: starts an HTTPS mock and an OCI registry, then becomes `sandboxd serve`.

usage: inside.py CERTIFICATES MOCK_PORT REGISTRY_ADDRESS SERVE_ARGS...

Every import costs time under emulation, hence no http.server.
"""

import os
import socket
import sys


def answer(context, connection):
    """Echoes the request's head in hex, in which the gateway cannot mask a secret."""
    connection.settimeout(120)
    try:
        with context.wrap_socket(connection, server_side=True) as stream, stream.makefile("rb") as lines:
            head = b""
            while (line := lines.readline()).strip():
                head += line
            body = head.hex().encode()
            stream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s" % (len(body), body))
    except OSError as error:
        print(f"mock: {error}", file=sys.stderr)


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


def main():
    certificates, mock_port, registry, *options = sys.argv[1:]
    listener = socket.create_server(("127.0.0.1", int(mock_port)))
    parent = os.getpid()
    if os.fork() == 0:
        pid = start_registry(registry, certificates)
        serve_mock(listener, certificates, parent)
        os.kill(pid, 9)
    else:
        os.execvp("sandboxd", ["sandboxd", "serve", "--data-dir", f"{os.environ['TMPDIR']}/data", *options])


if __name__ == "__main__":
    main()
