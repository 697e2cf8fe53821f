#!/bin/sh
# What E2B's SDKs assume: bash, sudo, curl, git, certificates and the account `user`
has() {
    command -v "$1" >/dev/null
}

install_packages() {
    if has apt-get; then
        apt-get -qq -o Acquire::Retries=0 update &&
            DEBIAN_FRONTEND=noninteractive apt-get -qq --yes --no-install-recommends install "$@"
    elif has apk; then
        apk add --quiet --no-cache "$@"
    elif has zypper; then
        zypper --quiet --non-interactive install "$@"
    else
        manager=$(command -v dnf || command -v microdnf || command -v yum) && "$manager" -y install "$@"
    fi
}

missing=
for tool in bash curl git sudo; do
    has "$tool" || missing="$missing $tool"
done
has pgrep || missing="$missing procps"
has update-ca-certificates || has update-ca-trust || missing="$missing ca-certificates"
# shellcheck disable=SC2086 # It is a list.
if [ -n "$missing" ] && ! install_packages $missing; then
    echo "going on without$missing: the image has no package manager, or the daemon's --build-allow lacks its sources"
    echo 'if the failure was a passing one, build again with skip_cache'
fi

if [ ! -e /bin/bash ]; then
    printf '#!/bin/sh\nexec /bin/sh "$@"\n' >/bin/bash
    chmod 755 /bin/bash
fi
# Commands run in login shells, and /etc/profile would replace the template's PATH. The name sorts before all others.
mkdir -p /etc/profile.d
rm -f /etc/profile.d/00-sandboxd-path.sh
# shellcheck disable=SC2016 # For those shells.
echo 'PATH=${SANDBOXD_PATH:-$PATH}' >/etc/profile.d/00-0-sandboxd-path.sh
