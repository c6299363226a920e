#!/usr/bin/env bash
# Checks the structure of the sources: which folders may include which, that the daemon's folders
# are entered by one header each, that no files depend on each other in a circle, and that each part
# of a group has one writer. It takes the tree to check, which is this one by default.
set -u
cd "${1:-$(dirname "$0")/..}" || exit 1
status=0
folders=$(find daemon -mindepth 1 -type d)

# Usage: forbid RULE, with the lines that break it on standard input
forbid() {
    if grep .; then
        echo "$1"
        status=1
    fi
}

# Usage: allow PATTERN FOLDER [GREP-OPTION]...
allow() {
    local pattern=$1
    shift
    forbid "${1%/*.[ch]} may include only: $pattern" < <(
        grep -HrnE '^\s*#\s*include\s*("|<(syncbn|proto|kernels|client|daemon|tests)/)' "$@" |
            awk -v allowed="include *[\"<]($pattern)" '$0 !~ allowed || /\.\.\//'
    )
}

# Usage: layer FOLDER [FOLDER THAT IT USES]...
# A folder of the daemon may include its own headers, and of another only the one of that name.
layer() {
    local pattern="proto/|daemon/$1/[a-z_]+[.]h" used
    for used in "${@:2}"; do
        pattern+="|daemon/$used/${used##*/}[.]h"
    done
    [ "$1" != syncbnctl ] || pattern+='|syncbn/'
    allow "$pattern" "daemon/$1"/*.[ch]
    folders=$(grep -vx "daemon/$1" <<<"$folders")
}

allow 'proto/util/' proto/util
allow 'proto/' proto
allow 'proto/|kernels/' kernels
allow 'proto/|kernels/|client/|syncbn/' client --exclude-dir=torch --exclude-dir=examples --exclude-dir=include
allow 'syncbn/' client/include
allow 'syncbn/|[a-z_]+[.]h' client/examples
layer common
layer protocol common
layer net common protocol
layer coordinator common protocol net
layer node common protocol net
layer monitor common protocol net coordinator node
layer syncbnd common protocol net coordinator node monitor
layer worker/transport common protocol worker/sandbox
layer worker/sandbox common protocol
layer worker common protocol worker/transport worker/sandbox
layer syncbnctl common
forbid "every folder of the daemon needs a layer here" <<<"$folders"

# A source and its header are one module. It depends on those that it includes, and on those whose
# functions it names, wherever they are declared.
c_dependencies() {
    local sources
    mapfile -t sources < <(find proto kernels client daemon -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
    awk '
        FNR == 1 { module = FILENAME; sub(/\.[a-z]+$/, "", module) }
        /^#include "/ { header = $2; gsub(/"|\.[a-z]+"/, "", header); print module, header }
        FILENAME !~ /\.c$/ || /^ *(\/\*|\* )/ { next }
        /^[a-z_].*[a-z_]\(/ && !/;$/ {
            name = $0; sub(/\(.*/, "", name); sub(/.*[ *]/, "", name)
            own[module, name] = 1
            if ($1 != "static" && name !~ /^(main|static_assert)$/ && module !~ /no_gpu|interpose/) owner[name] = module
        }
        { line = $0; gsub(/"[^"]*"/, "", line); count = split(line, words, /[^A-Za-z0-9_]+/)
          for (i = 1; i <= count; i++) uses[module, words[i]] = 1 }
        END { for (use in uses) { split(use, part, SUBSEP)
                  if (part[2] in owner && part[2] ~ /_/ && !(use in own)) print part[1], owner[part[2]] } }' "${sources[@]}"
}

# Within a folder. import-linter keeps the folders in their order.
python_dependencies() {
    (cd client/torch/syncbn_torch && awk '
        FNR == 1 { module = folder = FILENAME; sub(/\.py$/, "", module); sub(/\/.*/, "", folder) }
        $1 == "from" && $2 == "." { for (i = 4; i <= NF; i++) { sub(/,/, "", $i); print module, folder "/" $i } }
        $1 == "from" && $2 ~ /^\.[a-z_]/ { print module, folder "/" substr($2, 2) }' _*/*.py)
}

forbid "C files may not depend on each other in a circle" < <(c_dependencies | tsort 2>&1 >/dev/null)
forbid "Python files may not import each other in a circle" < <(python_dependencies | tsort 2>&1 >/dev/null)

for folder in daemon/node daemon/coordinator; do
    while read -r part writer; do
        path="(nodes\.)?$part"
        forbid "only $folder/$writer may write a group's $part" < <(
            grep -nE "group->$path(\[[^]]*\])?(\.[][a-z_.]+)? *([-+|&]?= |\+\+|--)|^ *struct \w+ \*\w+ = &?group->${path}[;[]" "$folder"/*.c |
                grep -v "^$folder/$writer:"
        )
    done < <(sed -nE 's|.*[ *](\w+)(\[.*\])?; +/\* writer: (.*) \*/|\1 \3|p' "$folder/group.h")
done
exit $status
