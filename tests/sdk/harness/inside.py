"""Runs on the KVM host: forks an HTTPS mock, then becomes `sandboxd serve`.

usage: inside.py CERTIFICATES MOCK_PORT SERVE_ARGS...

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


def main():
    certificates, mock_port, *options = sys.argv[1:]
    listener = socket.create_server(("127.0.0.1", int(mock_port)))
    parent = os.getpid()
    if os.fork() == 0:
        serve_mock(listener, certificates, parent)
    else:
        os.execvp("sandboxd", ["sandboxd", "serve", "--data-dir", f"{os.environ['TMPDIR']}/data", *options])


if __name__ == "__main__":
    main()
