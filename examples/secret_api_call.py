"""Calls an API with a token that the sandbox never holds: the gateway adds it on the way out.

usage: API_TOKEN=... secret_api_call.py https://api.example.com/v1/me, after `eval "$(sandboxd env)"`
"""

import os
import sys
from urllib.parse import urlsplit

from e2b import Sandbox, Secret

url = sys.argv[1]
host = urlsplit(url).hostname or ""
secret = Secret.create("example-token", os.environ["API_TOKEN"])
try:
    with Sandbox.create(
        network={
            "allow_out": [urlsplit(url).netloc],
            "deny_out": ["0.0.0.0/0"],
            "rules": {host: [{"transform": {"headers": {"Authorization": f"Bearer {Secret.fill(secret)}"}}}]},
        }
    ) as sandbox:
        print(sandbox.commands.run('curl --silent --show-error "$URL"', envs={"URL": url}).stdout)
finally:
    Secret.destroy(secret.secret_id)
