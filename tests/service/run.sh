#!/usr/bin/env bash
# Usage: run.sh BUILD
# Bootstraps this system's release afresh, boots it under its own systemd with no network, and runs
# inside.sh there with two revisions of the packages. DEBIAN_MIRROR chooses the mirror.
set -euo pipefail
if [ "$(id -u)" != 0 ]; then
    echo "ok 1 # SKIP the service test, since it needs root"
    exit
fi
root=$(mktemp -d /var/tmp/syncbn-service-XXXXXX)
trap 'rm -rf --one-file-system "$root" "$root.log"' EXIT
chmod 755 "$root"
quietly() {
    "$@" >"$root.log" 2>&1 || { sed 's/^/# /' "$root.log" && false; }
}

mkdir -p "$root"/test/{1,2,data}
for revision in 2 1; do
    quietly make deb BUILD="$1" DEB_REVISION=$revision
    cp "$1"/deb/*.deb "$root/test/$revision"
done
cp "${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}"/*.gz "$root/test/data"
cp tests/tap.sh tests/service/inside.sh "$root/test"

# Only what the packages declare, and what a user needs to build the example.
declared=$(for package in "$root"/test/1/*.deb; do dpkg-deb -f "$package" Depends; done |
    tr ',' '\n' | awk '!/syncbn/ {print $1}' | sort -u | paste -sd,)
# shellcheck disable=SC1091
quietly debootstrap --variant=minbase \
    --include="$declared,systemd,systemd-sysv,dbus,iproute2,gcc,libc6-dev,pkgconf,zlib1g-dev" \
    "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}

cat >"$root/etc/systemd/system/test.service" <<'UNIT'
[Unit]
Wants=multi-user.target
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=exec
ExecStart=/test/inside.sh
StandardOutput=file:/test/results
StandardError=inherit
RuntimeMaxSec=300
UNIT
quietly systemd-nspawn -D "$root" --private-network --register=no --keep-unit --console=pipe \
    --boot systemd.unit=test.service </dev/null
cat "$root/test/results"
if ! grep -q '^1\.\.' "$root/test/results" || grep -q '^not ok' "$root/test/results"; then
    journalctl -D "$root/var/log/journal" -u syncbnd.service --no-pager | sed 's/^/# /'
    exit 1
fi
