#!/bin/sh
# Each of these puts one file or directory in /download, and prints its checksum.
# usage: download.sh file URL NAME | download.sh git URL REF SUBDIRECTORY KEEPS-GIT-DIR
set -eu
mkdir /download
if [ "$1" = file ]; then
    curl --silent --show-error --fail --location --globoff --remote-time --retry 3 --proto =http,https \
        --output "/download/$3" --url "$2"
    chmod 600 "/download/$3"
    printf sha256:
    sha256sum <"/download/$3" | cut -c -64
    exit
fi

export GIT_TERMINAL_PROMPT=0
git clone --quiet --no-checkout -- "$2" /repository
cd /repository
# A branch is only remote so far, and a pull request is not even that.
commit=$(git rev-parse --quiet --verify "origin/$3^{commit}" || git rev-parse --quiet --verify --end-of-options "$3^{commit}" ||
    { git fetch --quiet --end-of-options origin "$3" && git rev-parse FETCH_HEAD; })
git checkout --quiet --detach "$commit"
git submodule --quiet update --init --recursive
# The URL may hold a login.
git remote set-url origin "$(printf %s "$2" | sed 's|://[^/]*@|://|')"
rm -rf .git/logs .git/FETCH_HEAD
[ "$5" = true ] || find . -name .git -prune -exec rm -rf {} +
mv "$(realpath "./$4")" /download/repository
echo "$commit"
