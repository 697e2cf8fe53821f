# shellcheck shell=bash
# Installs pinned tools under the target folder.

environments=$CARGO_TARGET_DIR/sdk

# provide NAME PINS COMMAND...: has COMMAND fill the folder NAME, unless it was last filled from the same PINS.
provide() {
    local folder=$environments/$1 pins=$2
    shift 2
    [[ ! -f $folder/pins || $(<"$folder/pins") != "$pins" ]] || return 0
    echo "dev: installing $folder" >&2
    rm -rf "$folder"
    mkdir -p "$environments"
    "$@" "$folder" </dev/null
    echo "$pins" >"$folder/pins"
}

# from_conda_forge PACKAGE... FOLDER
from_conda_forge() {
    if ! command -v micromamba >/dev/null; then
        echo "dev: put micromamba on PATH, to install ${*:1:$#-1}" >&2
        exit 125
    fi
    micromamba create --quiet --yes --prefix "${!#}" --channel conda-forge "${@:1:$#-1}"
}
