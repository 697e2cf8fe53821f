#!/bin/sh
# Builds the base template as disk.ext4 in the current folder. It needs no root.
# usage: base.sh SUITE [APT-SOURCE-LINE]...
set -eu
suite=$1
shift

packages=bash,ca-certificates,curl,git,iproute2,less,libnss-myhostname,netbase,procps,sudo
packages=$packages,python3,python3-pip,python3-venv,python-is-python3,nodejs

# shellcheck disable=SC2016 # mmdebstrap's hooks get the new root as $1.
mmdebstrap --variant=minbase --format=tar --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt=force-unsafe-io --aptopt='Acquire::Retries "3"' \
    --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash --groups sudo user' \
    "$suite" - "$@" >root.tar

echo 'I: making the disk'
# fakeroot carries owners, modes and devices from the archive to the disk.
fakeroot sh -eu <<'END'
mkdir root
tar --numeric-owner -xpf root.tar -C root
cd root
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >etc/sudoers.d/user
chmod 440 etc/sudoers.d/user
# A sandbox is its own virtual environment.
rm -f usr/lib/python3*/EXTERNALLY-MANAGED
# Programs written for E2B install there without sudo.
find usr/local -type d -exec chmod 777 {} +
# These two came from the host.
rm -f etc/hostname etc/resolv.conf
printf '127.0.0.1 localhost\n::1 localhost\n' >etc/hosts
chmod 644 etc/hosts
cd ..
# No journal or checksums: a sandbox's disk never outlives its memory.
mke2fs -q -t ext4 -b 4096 -m 0 -N 2000000 -O ^has_journal,^metadata_csum,^resize_inode,sparse_super2 \
    -E lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0 -d root disk.ext4 64G
END
chmod 444 disk.ext4
