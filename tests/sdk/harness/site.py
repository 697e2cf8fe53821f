"""An HTTPS server of static files on the real machine's loopback, and how the CLI is told of it."""

import functools
import http.server
import ssl
import threading
from contextlib import contextmanager

from harness import MOCK_NAME

# For a command that runs in the folder of the certificates.
GATEWAY = ["--allow-private", "127.0.0.1", "--upstream-ca", "authority.pem", "--resolve", f"{MOCK_NAME}=127.0.0.1"]


@contextmanager
def serving(home):
    """Serves `home/site` with the certificate in `home`, and yields the site's `NAME:PORT`."""
    (home / "site").mkdir(exist_ok=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(home / "mock.pem", home / "mock.key")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=home / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        site.socket = context.wrap_socket(site.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=site.serve_forever).start()
        try:
            yield f"{MOCK_NAME}:{site.server_port}"
        finally:
            site.shutdown()
