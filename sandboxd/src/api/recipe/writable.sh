#!/bin/sh
# Let every account write in /usr/local and /code
mkdir -p /code /usr/local 2>/dev/null || true
# A directory that others cannot even read is meant to be private.
find /code /usr/local -type d -perm -005 ! -perm -777 -exec chmod a+rwx {} + 2>/dev/null ||
    chmod a+rwx /code/. /usr/local/. /usr/local/*/ 2>/dev/null || true
