#!/bin/sh
# Makes the Debian in the current folder into what programs in a sandbox expect.
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >etc/sudoers.d/user
chmod 440 etc/sudoers.d/user
# A sandbox is its own virtual environment.
rm -f usr/lib/python3*/EXTERNALLY-MANAGED
# Programs written for E2B install there without sudo.
mkdir -p code
find code usr/local -type d -exec chmod 777 {} +
# These came from where it was built.
rm -f etc/hostname etc/machine-id etc/resolv.conf
printf '127.0.0.1 localhost\n::1 localhost\n' >etc/hosts
chmod 644 etc/hosts
