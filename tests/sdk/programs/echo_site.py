"""Runs in a guest: echoes an HTTP request's first line, credentials and body, or each short WebSocket message."""

import base64
import hashlib
import socketserver
import sys

WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
CLOSE_FRAME = 0x88


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        request = self.rfile.readline()
        headers = {}
        credentials = b""
        while line := self.rfile.readline().strip():
            name, _, value = line.partition(b":")
            headers[name.lower()] = value.strip()
            if name.lower() in (b"authorization", b"x-access-token", b"x-api-key"):
                credentials += value.strip()
        if key := headers.get(b"sec-websocket-key"):
            self.echo_messages(key)
        else:
            length = int(headers.get(b"content-length", 0))
            body = request + credentials + self.rfile.read(length)
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\nConnection: close\r\n\r\n" % len(body) + body)

    def echo_messages(self, key):
        accept = base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest())
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept
        )
        while head := self.rfile.read(6):
            kind = head[0]
            length = head[1] & 0x7F
            mask = head[2:]
            message = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([kind, length]) + message)
            if kind == CLOSE_FRAME:
                return


with socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Echo) as server:
    print("listening", flush=True)
    server.serve_forever()
