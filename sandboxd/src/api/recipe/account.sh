#!/bin/sh
# Make the account, if the image lacks it
# usage: account.sh NAME [sudo]
if ! grep -qs "^$1:" /etc/passwd; then
    id=1000
    while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "$1:x:$id:$id::/home/$1:/bin/bash" >>/etc/passwd
    grep -qs "^$1:" /etc/group || echo "$1:x:$id:" >>/etc/group
    [ ! -e /etc/shadow ] || echo "$1:*:1::::::" >>/etc/shadow
    mkdir -p "/home/$1"
    chown "$id:$id" "/home/$1"
fi
if [ "${2:-}" = sudo ]; then
    mkdir -p /etc/sudoers.d
    grep -qs "^$1 ALL=" /etc/sudoers.d/user || echo "$1 ALL=(ALL:ALL) NOPASSWD: ALL" >>/etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
fi
