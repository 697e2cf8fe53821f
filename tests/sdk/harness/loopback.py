"""Plain HTTP to the servers that the tests start."""

import httpx

from harness import TIMEOUT

# One client for all, as making one loads every trusted certificate. Servers restart, so it keeps no connection.
client = httpx.Client(trust_env=False, timeout=TIMEOUT, limits=httpx.Limits(max_keepalive_connections=0))
