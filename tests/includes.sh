#!/usr/bin/env bash
# Checks the direction of includes. Project headers are named from the top of the tree, so a folder
# may include only what its pattern allows.
set -u
status=0

# Usage: allow PATTERN FOLDER [GREP-OPTION]...
allow() {
    local pattern=$1
    shift
    if grep -rnE '^\s*#\s*include\s*("|<(syncbn|proto|kernels|client|daemon|tests)/)' "$@" |
        awk -v allowed="include *[\"<]($pattern)" '$0 !~ allowed || /\.\.\// {print; found = 1} END {exit !found}'; then
        echo "$1 may include only: $pattern"
        status=1
    fi
}

allow 'proto/' proto
allow 'proto/|kernels/' kernels
allow 'proto/|kernels/|client/|syncbn/' client --exclude-dir=torch --exclude-dir=examples --exclude-dir=include
allow 'syncbn/' client/include
allow 'syncbn/|[a-z_]+[.]h' client/examples
allow 'proto/|daemon/common/' daemon/common
allow 'proto/|daemon/(common|peers)/' daemon/peers
allow 'proto/|daemon/(common|peers|coordinator)/' daemon/coordinator
allow 'proto/|daemon/(common|peers|coordinator|syncbnd)/' daemon/syncbnd
allow 'proto/|daemon/(common|worker)/' daemon/worker
allow 'proto/|daemon/(common|syncbnctl)/|syncbn/' daemon/syncbnctl
exit $status
