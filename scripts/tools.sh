# shellcheck shell=bash
# Installs pinned tools under the target directory.

environments=$CARGO_TARGET_DIR/sdk

# provide NAME PINS COMMAND...: has COMMAND fill the directory NAME, unless it was last filled from the same PINS.
provide() {
    local directory=$environments/$1 pins=$2
    shift 2
    mkdir -p "$environments"
    {
        # Stages run side by side, and micromamba's cache takes one writer at a time.
        flock 9
        if [[ ! -f $directory/pins || $(<"$directory/pins") != "$pins" ]]; then
            echo "dev: installing $directory" >&2
            rm -rf "$directory"
            "$@" "$directory" </dev/null 9>&-
            echo "$pins" >"$directory/pins"
        fi
    } 9>"$environments/lock"
}

# from_conda_forge PACKAGE... DIRECTORY
from_conda_forge() {
    if ! command -v micromamba >/dev/null; then
        echo "dev: put micromamba on PATH, to install ${*:1:$#-1}" >&2
        exit 125
    fi
    micromamba create --quiet --yes --prefix "${!#}" --channel conda-forge "${@:1:$#-1}"
}
