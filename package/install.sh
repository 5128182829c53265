#!/usr/bin/env bash
# Installs the tree beside this script into a folder, or removes an installation from one.
set -euo pipefail
export LC_ALL=C
unset CDPATH

# Paths within the installation. The manifest lists the installed files, and the created folders with a final slash.
manifest=share/tutti/manifest
work=.tutti-install

usage() {
    cat <<END
usage: ./install.sh [-u] -d DIR

  -d DIR  install in DIR, in place of any Tutti that this script put there, and print the paths to export
  -u      remove from DIR what this script installed, and nothing else
END
}

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

exists() {
    [[ -e $1 || -L $1 ]]
}

# Reads a manifest, and removes those of its folders that are empty.
remove_folders() {
    sort -r | while read -r path; do
        [[ $path != */ ]] || rmdir "$dir/${path#./}" 2>/dev/null || true
    done
}

# Rolls back the moves that replace() has made. If a run was killed, the next run does this for it.
undo() {
    local path folders=
    if [[ -e $work/moves ]]; then
        while read -r path; do
            if exists "$work/old/${path//\//:}"; then
                mv -fT "$work/old/${path//\//:}" "$path"
            elif [[ -e $work/added/${path//\//:} ]]; then
                ! exists "$path" || rm "$path"
            fi
        done <"$work/moves"
    fi
    [[ ! -e $work/folders ]] || folders=$(<"$work/folders")
    [[ ! -e $work ]] || chmod -R u+w "$work" # a copy that was cut short may still be read-only
    rm -rf "$work"
    remove_folders <<<"$made$folders"
}

# Copies everything to the folder's own file system, where only renaming is left to do.
stage() {
    local path
    local -A is_ours=()
    for path in "${earlier[@]}"; do
        is_ours[$path]=1
    done
    mkdir -p "$work/new/${manifest%/*}"
    touch "$work/folders"
    cp -RP --preserve=mode "$source"/{bin,include,lib,share} "$work/new"
    chmod -R u+w "$work/new" # nothing can be moved out of a read-only folder
    touch "$work/new/$manifest"
    (cd "$work/new" && find . -mindepth 1 \( -type d -printf '%P/\n' -o -printf '%P\n' \)) >"$work/tree"
    while read -r path; do
        if [[ $path == */ ]]; then
            [[ -d $path ]] || ! exists "${path%/}" || fail "$dir/${path%/} is in the way, and is not a folder"
            [[ -d $path ]] || echo "$path" >>"$work/folders"
        elif exists "$path" && [[ ! ${is_ours[$path]-} || -d $path ]]; then
            fail "$dir/$path is in the way, and this script did not install it"
        fi
    done <"$work/tree"
    { sed '/\/$/d' "$work/tree" && cat "$work/folders" && printf '%s\n' "$made" "${earlier[@]}" | sed '/\/$/!d'; } |
        sort -u >"$work/new/$manifest"
}

# Each file is renamed, never rewritten, so programs that are running keep the libraries that they have.
replace() {
    local path
    mkdir "$work/old" "$work/added"
    sed '/\/$/!d' "$work/tree" | xargs -d '\n' mkdir -p
    printf '%s\n' "${earlier[@]}" | sort -u - "$work/tree" | sed '/\/$/d; /^$/d' >"$work/moves"
    while read -r path; do
        if exists "$path"; then
            mv -T "$path" "$work/old/${path//\//:}"
        elif exists "$work/new/$path"; then
            : >"$work/added/${path//\//:}"
        fi
        ! exists "$work/new/$path" || mv -T "$work/new/$path" "$path"
    done <"$work/moves"
    rm "$work/moves" # from here on there is no way back
}

print_paths() {
    local quoted="'${dir//\'/\'\\\'\'}'"
    cat <<END
# $version is installed. To use it:
export PATH=$quoted/bin:"\$PATH"
export LD_LIBRARY_PATH=$quoted/lib"\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
export PKG_CONFIG_PATH=$quoted/lib/pkgconfig"\${PKG_CONFIG_PATH:+:\$PKG_CONFIG_PATH}"
# To put it in place of a library for every program, add lib/tutti/nccl, mccl, mpich or openmpi to LD_LIBRARY_PATH.
END
}

install() {
    trap undo EXIT
    stage
    version=$(LD_LIBRARY_PATH='' "$work/new/bin/tutti" --version) ||
        fail "this build does not run here, so nothing was installed. It needs hwloc 2, libsodium and Jansson."
    replace
    trap - EXIT
    rm -rf "$work"
    print_paths
}

# The manifest goes last, so that a removal that fails can be run again.
uninstall() {
    ((${#earlier[@]})) || fail "this script has installed nothing in $dir: there is no $manifest"
    printf '%s\n' "${earlier[@]}" | sed "/\/$/d; \|^$manifest$|d" | xargs -d '\n' rm -f --
    rm "$manifest"
    printf '%s\n' "${earlier[@]}" | remove_folders
    echo "Tutti is removed from $dir."
}

action=install dir='' made='' earlier=()
[[ ${1-} != --help ]] || set -- -h
while getopts d:uh option; do
    case $option in
    d) dir=$OPTARG ;;
    u) action=uninstall ;;
    h) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
done
if [[ ! $dir ]] || ((OPTIND <= $#)); then
    usage >&2
    exit 2
fi

source=$(dirname "$(readlink -f "$0")")
dir=$(realpath -m -- "$dir")
if [[ $action == install ]]; then
    [[ -e $source/bin/tutti ]] || fail "there is no bin/tutti beside this script; run the one in the unpacked archive"
    [[ $dir != *[:\;$'\n']* ]] || fail "a search path cannot hold $dir, which has a colon, semicolon or line break"
    [[ -d $dir ]] || made=$'./\n'
    mkdir -p "$dir"
fi
[[ -d $dir && -w $dir ]] || fail "$dir is not a folder that you may write to"
cd "$dir"

# Some network file systems have no locks. Only a lock that is held is a reason to stop.
exec 9<.
flock --nonblock --conflict-exit-code 75 9 2>/dev/null || (($? != 75)) || fail "another install.sh is at work in $dir"
[[ ! -e $work ]] || undo
[[ ! -e $manifest ]] || mapfile -t earlier <"$manifest"
"$action"
