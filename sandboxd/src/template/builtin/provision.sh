#!/bin/sh
# Turns a Debian image into a built-in template, from inside a sandbox. It takes debian.sh's variables.
set -eu
export DEBIAN_FRONTEND=noninteractive
# A slim image leaves out the file that locale-gen reads, and the directory that Java's packages write in.
mkdir -p /etc/dpkg/dpkg.cfg.d /usr/share/man/man1
printf '%s\n' force-unsafe-io path-include=/usr/share/locale/locale.alias >/etc/dpkg/dpkg.cfg.d/zz-sandboxd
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
