#!/bin/sh
# What E2B's SDKs assume: the account `user`, and /bin/bash
if ! grep -qs '^user:' /etc/passwd; then
    id=1000
    while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "user:x:$id:$id::/home/user:/bin/bash" >>/etc/passwd
    echo "user:x:$id:" >>/etc/group
    [ ! -e /etc/shadow ] || echo 'user:*:1::::::' >>/etc/shadow
    mkdir -p /home/user /etc/sudoers.d
    chown "$id:$id" /home/user
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
fi
if [ ! -e /bin/bash ]; then
    printf '#!/bin/sh\nexec /bin/sh "$@"\n' >/bin/bash
    chmod 755 /bin/bash
fi
# Commands run in login shells, and /etc/profile would replace the template's PATH.
mkdir -p /etc/profile.d
# shellcheck disable=SC2016 # For those shells.
echo 'PATH=${SANDBOXD_PATH:-$PATH}' >/etc/profile.d/00-sandboxd-path.sh
