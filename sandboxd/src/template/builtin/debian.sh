#!/bin/sh
# Builds a built-in template as disk.ext4 in the current folder. It needs no root.
# usage: debian.sh SUITE [APT-SOURCE-LINE]..., with PACKAGES, WHEELS, an apt PATTERN of more packages, and two
# scripts: CONFIGURE runs in the new system, and FINISH on its files.
set -eu
suite=$1
shift

# shellcheck disable=SC2016 # mmdebstrap's hooks get the new root as $1.
mmdebstrap --variant=minbase --format=tar --include="$PACKAGES" ${PATTERN:+"--include=$PATTERN"} \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-include=/usr/share/locale/locale.alias' \
    --dpkgopt=force-unsafe-io --aptopt='Acquire::Retries "3"' \
    --customize-hook='chroot "$1" sh -euc "$CONFIGURE"' \
    "$suite" - "$@" >root.tar

# fakeroot carries owners, modes and devices from the archive to the disk.
fakeroot sh -eu <<'END'
umask 022
mkdir root
tar --numeric-owner -xpf root.tar -C root
rm root.tar
if [ -n "$WHEELS" ]; then
    echo 'I: installing Python packages'
    python=$(readlink root/usr/bin/python3)
    python3 -m pip install --quiet --only-binary :all: --python-version "${python#python}" \
        --target "root/usr/local/lib/$python/dist-packages" $WHEELS
fi
echo 'I: making the disk'
(cd root && sh -euc "$FINISH")
# No journal or checksums: a sandbox's disk never outlives its memory.
mke2fs -q -t ext4 -b 4096 -m 0 -N 2000000 -O ^has_journal,^metadata_csum,^resize_inode,sparse_super2 \
    -E lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0 -d root disk.ext4 64G
END
chmod 444 disk.ext4
