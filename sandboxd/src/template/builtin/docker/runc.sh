#!/bin/sh
# Stands in for runc, and makes each container trust the gateway: it gets its own and the sandbox's certificates
# in one bundle, and the variables that point to it. Its own variables win, and with SANDBOXD_TRUST=0 nothing is added.
set -eu
roots=etc/ssl/certs/ca-certificates.crt

# The bundle goes in /dev, as a mount point anywhere else would end up in the layers of a build.
# shellcheck disable=SC2016 # These are jq's variables.
definitions='
    def inside: "/dev/sandboxd-roots.pem";
    def wants_trust: any(.env[]?; . == "SANDBOXD_TRUST=0") | not;
    def names: "GIT_SSL_CAINFO", ($ENV | to_entries[] | select(.value | contains("/ca-certificates")) | .key);
    def own_names: [.env[]? | split("=")[0]];
    def add_variables: if wants_trust then .env += ([names] - own_names | map("\(.)=\(inside)")) else . end;
    def bundle: {source: $joined, destination: inside, type: "bind", options: ["bind", "ro"]};
    def add_bundle: if .process | wants_trust then .mounts += [bundle] else . end;
'

# join_roots FOLDER: writes the bundle for the container that is described in this folder.
join_roots() {
    cat "/$roots" >"$1/roots.pem"
    chmod 644 "$1/roots.pem"
    root=$(cd "$1" && realpath "$(jq -r .root.path config.json)")
    # A symlink of the image's must not bring in a file of the sandbox's.
    if [ -f "$root/$roots" ] && [ "$(realpath "$root/$roots")" = "$root/$roots" ]; then
        cat "$root/$roots" >>"$1/roots.pem"
    fi
}

# edit FILE FILTER
edit() {
    jq --arg joined "${1%/*}/roots.pem" "$definitions $2" "$1" >"$1.new"
    mv "$1.new" "$1"
}

previous=
for argument; do
    case $previous in
        --bundle)
            join_roots "$argument"
            edit "$argument/config.json" 'add_bundle | .process |= add_variables'
            ;;
        --process) edit "$argument" add_variables ;;
    esac
    previous=$argument
done
PATH=/usr/sbin:/usr/bin exec runc "$@"
