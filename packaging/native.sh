#!/usr/bin/env bash
# Usage: native.sh BUILD FOLDER
# Copies the programs to a folder that needs only the C library, wherever it is put.
set -euo pipefail
build=$1 out=$2
programs=(bin/syncbnd bin/syncbnctl libexec/syncbn/syncbnd-worker)

# Usage: carry FILE PLACE
# The older kind of search path wins over LD_LIBRARY_PATH, which may lead to other releases.
carry() {
    install -D -s "$1" "$out/$2"
    patchelf --force-rpath --set-rpath "\$ORIGIN/$(realpath --relative-to="$(dirname "$out/$2")" "$out/lib")" "$out/$2"
}

rm -rf "$out"
mkdir -p "$out/lib"
for program in "${programs[@]}" lib/libsyncbn-exit-hook.so; do
    carry "$build/$program" "$program"
done
ldd "${programs[@]/#/$build/}" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread)\./ {print $3}' | sort -u >"$out/list"
while read -r library; do
    carry "$library" "lib/${library##*/}"
    # Their licences ask for that.
    if owner=$(dpkg-query -S "*/$(basename "$(realpath "$library")")" 2>/dev/null); then
        notice=/usr/share/doc/${owner%%:*}/copyright
        [ ! -f "$notice" ] || install -D -m 644 "$notice" "$out/licenses/${owner%%:*}"
    fi
done <"$out/list"

# UCX looks for its fabrics beside itself. They load where the node has its own RDMA libraries.
for module in "$(dirname "$(grep /libucs "$out/list")")"/ucx/libuct_{ib,ib_*,rdmacm}.so.0; do
    [ ! -e "$module" ] || carry "$module" "lib/ucx/${module##*/}"
done
rm "$out/list"
