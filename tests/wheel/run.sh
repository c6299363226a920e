#!/usr/bin/env bash
# Usage: run.sh BUILD
# Checks the portable wheel, and trains with it on the oldest and the newest Debian, as a user with
# no compiler. DEBIAN_MIRROR chooses the mirror.
# shellcheck disable=SC2317 # tests are called by name
set -u
build=$(realpath "$1")
wheel=$(echo "$build"/wheel/*.whl)
if [ "$(id -u)" = 0 ] && [ -z "${IN_OWN_NAMESPACE:-}" ]; then
    IN_OWN_NAMESPACE=1 exec unshare --mount "$0" "$@"
fi
export TMPDIR=/var/tmp PATH=$PATH:/usr/sbin:/sbin
# shellcheck source=tests/tap.sh
. tests/tap.sh
native=$scratch/unpacked/syncbn_torch/native
python3 -m zipfile -e "$wheel" "$scratch/unpacked"
chmod +x "$native"/bin/* "$native"/libexec/*/*

auditwheel_accepts_its_tag() {
    [[ $wheel == *-cp38-abi3-manylinux_2_28_x86_64.whl ]]
    "$build/uv/bin/uv" tool run --quiet auditwheel show "$wheel" | tr '\n' ' ' |
        grep -E 'is consistent with the following platform tag: "manylinux_2_(1[0-9]|2[0-8])_x86_64"'
}

it_is_small_and_has_each_librarys_licence() {
    local size others
    size=$(stat -c %s "$wheel") others=$(find "$native/lib" -type f ! -name 'libsyncbn*' | wc -l)
    echo "# $size bytes, with $others other libraries"
    test "$size" -lt 50000000
    test "$others" -le 16
    for package in cuda-cudart jansson libnl libseccomp libsodium libuv rdma-core ucx; do
        test -s "$(find "$native/licenses/$package"-* -type f | head -n 1)"
    done
    test -e "$native/lib/ucx/libuct_ib_mlx5.so.0"
    if grep -rlF "$build" "$native" || grep -rlE '/home/[[:graph:]]*_placehold' "$native"; then false; fi
}

no_file_needs_a_glibc_after_2_28() {
    local newest
    newest=$(find "$native"/{bin,lib,libexec} -type f -exec objdump -p {} + | grep -oP ' GLIBC_\K[0-9.]+' | sort -V | tail -n 1)
    echo "# the newest symbol is of glibc $newest"
    printf '%s\n' "$newest" 2.28 | sort -V -C
}

it_has_kernels_from_sm_70_to_sm_120() {
    for architecture in 70 75 80 90 100 120; do
        grep -q "for 'sm_$architecture'" "$build/portable/obj/kernels/cuda/launch.ptxas"
    done
    grep -qa libcuda.so.1 "$native/lib/libsyncbn-client.so.0"
    "$build/toolchain/bin/nvcc" --version | grep 'release 12'
}

# The toolchain has the C library of EL8.
it_exchanges_on_glibc_2_28_itself() {
    local root=$scratch/el8
    mkdir -p "$root/proc" "$root/dev"
    cp -aL "$build"/toolchain/*/sysroot/lib64 "$native" "$root" 2>/dev/null || test -e "$root/lib64/libc.so.6"
    chmod -R a+rX "$root"
    unshare --mount sh -ec "mount -t proc proc '$root/proc'; mount --rbind /dev '$root/dev'
        chroot --userspec=1000:1000 '$root' /native/bin/syncbnctl run -n 1 /native/bin/syncbnctl health" | grep '^ok'
    for module in "$root"/native/lib/ucx/*; do
        unshare --mount sh -ec "mount -t proc proc '$root/proc'
            chroot '$root' /lib64/ld-linux-x86-64.so.2 --list ${module#"$root"}"
    done
}

# Usage: it_passes_the_cluster_tests_of AREA
it_passes_the_cluster_tests_of() {
    make --silent BUILD="${build#"$PWD"/}/cpu" NVCC= all "${build#"$PWD"/}/cpu/tests/cluster-$1"
    "$build/cpu/tests/cluster-$1" "$(realpath --relative-to="$build/cpu" "$native/bin/syncbnd")"
}

# Usage: as_user COMMAND, in $root and on $node, which may be empty for this machine's network
as_user() {
    # shellcheck disable=SC2016 # for the inner shell
    ${node:+ip netns exec $node} unshare --mount --uts sh -ec '
        [ -z "$1" ] || hostname "$1"
        mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"; mount --rbind /sys "$0/sys"
        exec chroot --userspec=1000:1000 "$0" env -i -C /home/trainer HOME=/home/trainer USER=trainer \
            PATH=/home/trainer/venv/bin:/usr/bin:/bin SSL_CERT_FILE=/certificates PIP_CERT=/certificates \
            OMP_NUM_THREADS=1 bash -ec "$2"' "$root" "${node:-}" "$1"
}

# Usage: it_installs RELEASE TORCH
it_installs() {
    debootstrap --variant=minbase --include=python3,python3-venv,git "$1" "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} | tail -n 3
    echo 'trainer:x:1000:1000::/home/trainer:/bin/sh' >>"$root/etc/passwd"
    cp /etc/resolv.conf /etc/hosts "$root/etc"
    cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$root/certificates"
    mkdir -p "$root/home/trainer/source"
    cp "$wheel" "$build/uv/bin/uv" client/torch/examples/segment.py "$root/home/trainer"
    git ls-files -z -co --exclude-standard | xargs -0 cp --parents -t "$root/home/trainer/source"
    chown -R 1000:1000 "$root/home/trainer"
    as_user "if command -v cc make || ls /usr/lib/*/libu{v,cp}.so*; then false; fi
        python3 -m venv venv && ./uv pip install --quiet --no-cache --python venv '$2' 'numpy'
        pip install --no-index *.whl
        python -c 'import platform, torch
print(\"#\", \"glibc\", platform.libc_ver()[1], \"Python\", platform.python_version(), \"PyTorch\", torch.__version__)'"
}

has_learnt() {
    awk '/^mean IoU/ {print "# " $0; good = $3 > 0.7} END {exit !good}'
}

it_trains_on_one_node() {
    as_user 'torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 segment.py --steps=100' | has_learnt
}

it_passes_its_self_test() {
    as_user 'torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m syncbn_torch.selftest'
}

it_trains_on_two_nodes() {
    local launch="GLOO_SOCKET_IFNAME=eth0 timeout 300 torchrun --nnodes=2 --master-addr=10.77.0.1 --node-rank"
    printf '10.77.0.%s node-%s\n' 1 0 2 1 >>"$root/etc/hosts"
    node="node-1" as_user "$launch=1 segment.py --steps=100" &
    node="node-0" as_user "$launch=0 segment.py --steps=100" 2>&1 | tee "$scratch/log" | has_learnt
    wait $!
    grep 'UCX between nodes' "$scratch/log"
}

a_plain_build_ends_with_what_is_missing_and_both_ways_out() {
    if as_user 'NVCC= pip install ./source' >"$scratch/log" 2>&1; then false; fi
    tail -n 16 "$scratch/log" | tee "$scratch/last"
    grep -q 'apt-get install.* libuv1-dev' "$scratch/last"
    grep -q 'SYNCBN_PORTABLE=1 pip install' "$scratch/last"
}

it_builds_from_a_git_url_with_no_compiler() {
    as_user 'git -C source init -q && git -C source add . &&
        git -C source -c user.name=test -c user.email=test@localhost commit -qm test
        pip uninstall -y syncbn-torch
        SYNCBN_PORTABLE=1 CUDA_ARCHS=90 pip install git+file:///home/trainer/source
        grep -qa libcuda.so.1 venv/lib/*/site-packages/syncbn_torch/native/lib/libsyncbn-client.so.0
        syncbnctl run -n 1 syncbnctl health'
}

make_two_nodes() {
    mount -t tmpfs tmpfs /run
    ip netns add node-0
    ip netns add node-1
    ip -n node-0 link add eth0 type veth peer name eth0 netns node-1
    for index in 0 1; do
        ip -n node-$index address add 10.77.0.$((index + 1))/24 dev eth0
        ip -n node-$index link set eth0 up
        ip -n node-$index link set lo up
    done
}

check auditwheel_accepts_its_tag
check it_is_small_and_has_each_librarys_licence
check no_file_needs_a_glibc_after_2_28
check it_has_kernels_from_sm_70_to_sm_120
if [ "$(id -u)" != 0 ]; then
    skip "the runs on other systems" "bootstrapping them needs root"
    finish
fi
check it_exchanges_on_glibc_2_28_itself
check it_passes_the_cluster_tests_of routes
check it_passes_the_cluster_tests_of fabric
make_two_nodes
for system in 'bullseye torch==2.4.0' 'sid torch'; do
    read -r release torch <<<"$system"
    root=$scratch/$release
    echo "# $release"
    check it_installs "$release" "$torch"
    check it_passes_its_self_test
    check it_trains_on_one_node
    check it_trains_on_two_nodes
    check a_plain_build_ends_with_what_is_missing_and_both_ways_out
    check it_builds_from_a_git_url_with_no_compiler
    rm -rf --one-file-system "$root"
done
finish
