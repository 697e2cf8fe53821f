#!/bin/sh
# The part of a built-in template's set-up that runs the template's own programs.

# Chromium's headless shell reads no policy, and trusts what NSS does. This has NSS read the system's bundle.
for home in /etc/skel /root; do
    mkdir -p "$home/.pki/nssdb"
    printf 'library=/usr/lib/x86_64-linux-gnu/pkcs11/p11-kit-trust.so\nname=System authorities\n\n' >"$home/.pki/nssdb/pkcs11.txt"
done

groups=sudo
if grep -q ^docker: /etc/group; then
    groups=sudo,docker
fi
useradd --create-home --shell /bin/bash --groups "$groups" user

echo 'en_US.UTF-8 UTF-8' >>/etc/locale.gen
locale-gen
