#!/usr/bin/env bash
# Usage: native.sh BUILD FOLDER DAEMON [TOOLCHAIN]
# Copies the programs to a folder that needs only the C library, wherever it is put. A daemon that
# serves HTTP also needs the system's libmicrohttpd, unless CARRY_HTTP is set. TOOLCHAIN is the conda
# environment that built them, if one did. CARRY_LIBRARIES names more of the build's libraries.
set -euo pipefail
build=$1 out=$2 daemon=$3 toolchain=${4:-}
from_system='c|m|dl|rt|pthread'
[ -n "${CARRY_HTTP:-}" ] || from_system+='|microhttpd'
declare -A sources=([bin/syncbnd]=$daemon)
for file in bin/syncbnctl libexec/syncbn/syncbnd-worker; do
    sources[$file]=$build/$file
done

# Usage: carry FILE PLACE
# The older kind of search path wins over LD_LIBRARY_PATH, which may lead to other releases.
carry() {
    install -D -s "$1" "$out/$2"
    patchelf --force-rpath --set-rpath "\$ORIGIN:\$ORIGIN/$(realpath --relative-to="$(dirname "$out/$2")" "$out/lib")" "$out/$2"
}

# Usage: package_of FILE
# Prints the folder of its conda package, as that was before this build's path was written into it.
package_of() {
    grep -lF "\"${1#"$toolchain"/}\"" "$toolchain"/conda-meta/*.json | head -n 1 |
        xargs sed -n 's/.*"extracted_package_dir": "\(.*\)",*/\1/p'
}

# Usage: carry_licence FILE
carry_licence() {
    local owner
    if [[ -n $toolchain && $1 == "$toolchain"/* ]]; then
        owner=$(package_of "$1")
        mkdir -p "$out/licenses/${owner##*/}"
        cp -r "$owner"/info/licenses/. "$out/licenses/${owner##*/}"
    elif owner=$(dpkg-query -S "*/${1##*/}" 2>/dev/null) && [ -f "/usr/share/doc/${owner%%:*}/copyright" ]; then
        install -D -m 644 "/usr/share/doc/${owner%%:*}/copyright" "$out/licenses/${owner%%:*}"
    fi
}

# Usage: clear_prefix FILE
# A conda package looks for settings and plugins under the prefix that it was built in. libibverbs
# warns unless its folder of settings exists, so it gets one that holds no file.
clear_prefix() {
    local offset path
    while IFS=: read -r offset path; do
        [[ $path == */libibverbs.d ]] && path=/sys/class || path=/nonexistent/${path#*_placehold*/}
        printf '%s\0' "$path" | dd of="$1" bs=1 seek="$offset" conv=notrunc status=none
    done < <(LC_ALL=C grep -aboE '/[[:graph:]]*_placehold[_a-z]*/[[:graph:]]*' "$1")
}

# Usage: carry_library FILE PLACE
carry_library() {
    local file
    file=$(realpath "$1")
    carry_licence "$file"
    [[ -z $toolchain || $file != "$toolchain"/* ]] || file=$(package_of "$file")/${file#"$toolchain"/}
    carry "$file" "$2"
    clear_prefix "$out/$2"
}

# Usage: find_libraries FILE...
find_libraries() {
    local file name
    for file; do
        for name in $(patchelf --print-needed "$file" | grep -vE "^(lib($from_system)\.|ld-)"); do
            name=$(ldd "$file" | awk -v name="$name" '$1 == name {print $3}')
            echo "$name"
            find_libraries "$name"
        done
    done
}

rm -rf "$out"
mkdir -p "$out/lib"
for place in "${!sources[@]}"; do
    carry "${sources[$place]}" "$place"
done
for library in ${CARRY_LIBRARIES:-}; do
    carry "$library" "lib/${library##*/}"
done
mapfile -t libraries < <(find_libraries "${sources[@]}" | xargs realpath --no-symlinks | sort -u)

# UCX looks for its fabrics beside itself. The system's modules load where the node has its own RDMA
# libraries. The toolchain's need newer ones than most nodes have, so those come along.
ucx=$(dirname "$(printf '%s\n' "${libraries[@]}" | grep /libucs)")/ucx
for module in "$ucx"/libuct_ib{,_mlx5,_efa}.so.0; do
    [ -e "$module" ] || continue
    carry_library "$module" "lib/ucx/${module##*/}"
    [ -z "$toolchain" ] || mapfile -t -O "${#libraries[@]}" libraries < <(find_libraries "$module" | grep -v /libuct_)
done
for library in "${libraries[@]}"; do
    [ -e "$out/lib/${library##*/}" ] || carry_library "$library" "lib/${library##*/}"
done
for library in ${toolchain:+"$toolchain"/targets/*/lib/libcudart_static.a}; do
    [ ! -e "$library" ] || carry_licence "$(realpath "$library")"
done
