#!/bin/sh
# Turns a Debian image into a built-in template, from inside a sandbox. It takes debian.sh's variables.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get update
# shellcheck disable=SC2086 # Both are lists.
{
    apt-get install --yes --no-install-recommends $PACKAGES ${PATTERN:+"$PATTERN"}
    [ -z "$WHEELS" ] || pip install --break-system-packages --no-cache-dir $WHEELS
}
rm -rf /var/lib/apt/lists/*
sh -euc "$CONFIGURE"
cd /
sh -euc "$FINISH"
