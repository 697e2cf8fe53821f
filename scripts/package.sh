#!/usr/bin/env bash
# Packs the programs on PATH, and the kernel that they have built, into the directory $1. `base` and the templates
# that the other arguments name are exported there too. `./dev package` calls it.
set -euo pipefail
umask 022

root=$(dirname "$(dirname "$(realpath "$0")")")
out=$(realpath -m "$1")
version=$(sandboxd --version | cut -d ' ' -f 2)
vmlinux=$(sandboxd prepare </dev/null | sed -n 1p)
kernel=$(dirname "$vmlinux")
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
mkdir -p "$out"
chmod 755 "$tree"
cd "$tree"

# put SOURCE DESTINATION
put() {
    install -D --mode 644 "$1" "$2"
}

# put_output DESTINATION COMMAND...
put_output() {
    mkdir -p "$(dirname "$1")"
    "${@:2}" >"$1"
}

for program in sandboxd egressd emulated-host; do
    install -D --strip "$(command -v "$program")" "usr/bin/$program"
done
# sandboxd recognises its kernel by the name of this directory.
shipped=usr/lib/sandboxd/kernel/$(basename "$kernel")
for file in "$kernel"/{vmlinux,config,source.sha256} "$root/guest-kernel/src/build.rs"; do
    put "$file" "$shipped/$(basename "$file")"
done
for file in "$root"/guest-kernel/{modules,tuning}/*; do
    put "$file" "$shipped/${file#"$root"/guest-kernel/}"
done
release=$(sed -n 's|^# Linux/[^ ]* \([^ ]*\) Kernel Configuration$|\1|p' "$kernel/config")
sed "s/@RELEASE@/${release:?the kernel config names no release}/" "$root/deploy/package/NOTICE" >"$shipped/NOTICE"

put "$root/deploy/package/sandboxd.service" usr/lib/systemd/system/sandboxd.service
put "$root/deploy/package/sysusers.conf" usr/lib/sysusers.d/sandboxd.conf
put "$root/deploy/package/sandboxd.toml" etc/sandboxd/sandboxd.toml
put "$root/deploy/alerts.yaml" usr/share/sandboxd/alerts.yaml
put "$root/deploy/package/sandboxd.apparmor" usr/share/sandboxd/sandboxd.apparmor
put_output usr/share/bash-completion/completions/sandboxd sandboxd completions bash
put_output usr/share/zsh/vendor-completions/_sandboxd sandboxd completions zsh
put_output usr/share/fish/vendor_completions.d/sandboxd.fish sandboxd completions fish
mkdir -p usr/share/man/man1
sandboxd manual-pages usr/share/man/man1
gzip -9n usr/share/man/man1/*
put_output usr/share/doc/sandboxd/copyright cat - "$root/LICENSE" <<<"For the guest's kernel, see /$shipped/NOTICE."
cp -r "$root/README.md" "$root/SECURITY.md" "$root/docs" usr/share/doc/sandboxd

tar --create --gzip --sort=name --owner=0 --group=0 --transform "s|^|sandboxd-$version/|" \
    --file "$out/sandboxd-$version-x86_64.tar.gz" etc usr

size=$(du -sk . | cut -f 1)
glibc=$(objdump -p usr/bin/* | grep -o 'GLIBC_[0-9.]*' | sort --version-sort | tail -n 1)
install -D --target-directory DEBIAN "$root"/deploy/package/{postinst,postrm}
echo /etc/sandboxd/sandboxd.toml >DEBIAN/conffiles
cat >DEBIAN/control <<END
Package: sandboxd
Version: $version
Architecture: amd64
Maintainer: The sandboxd project
Section: admin
Priority: optional
Installed-Size: $size
Depends: libc6 (>= ${glibc#GLIBC_}), libgcc-s1
Recommends: ca-certificates
Suggests: debian-archive-keyring, e2fsprogs, fakechroot, fakeroot, mmdebstrap, python3-pip
Description: sandboxes for AI agents' code, each a KVM microVM
 Runs commands in microVMs that suspend, fork and roll back, behind an egress
 gateway and E2B's API. The suggested packages build the built-in templates,
 which can be imported instead.
END
dpkg-deb --root-owner-group -Zxz -z1 --build . "$out/sandboxd_${version}_amd64.deb" >/dev/null

printf '%s\n' "$out/sandboxd_${version}_amd64.deb" "$out/sandboxd-$version-x86_64.tar.gz"

for template in base "${@:2}"; do
    sandboxd template export "$template" "$out/$template.template"
    echo "$out/$template.template"
done
