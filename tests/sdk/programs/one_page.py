"""Answers every request with one HTML file.

usage: one_page.py PORT FILE

Every import costs time under emulation, hence no http.server.
"""

import socket
import sys
import threading


def answer(connection, page):
    connection.recv(1 << 16)
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: %d\r\nConnection: close\r\n\r\n" % len(page)
    connection.sendall(head + page)
    connection.close()


def main():
    with open(sys.argv[2], "rb") as file:
        page = file.read()
    listener = socket.create_server(("0.0.0.0", int(sys.argv[1])))
    print("listening", flush=True)
    while True:
        connection, _ = listener.accept()
        threading.Thread(target=answer, args=(connection, page)).start()


main()
