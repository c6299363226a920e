#!/usr/bin/env bash
# Usage: bundle.sh BUILD gpu|sim PROGRAM...
# Packs the GPU check. The C tests go into the wheel's own folder of programs, and so run against the
# daemon and the libraries that users get.
set -euo pipefail
build=$1 kind=$2
shift 2
bundle=$build/$kind-check
native=$bundle/python/syncbn_torch/native

add_package() {
    "$UV" pip install --quiet --link-mode copy --python "$PYTHON" --target "$bundle/python" "$@"
}

rm -rf "$bundle"
# shellcheck disable=SC2046 # a package a word
add_package --python-version 3.9 $(grep ^pytest tests/torch/requirements.txt)
add_package --no-deps "$build"/local-wheel/*.whl
cp --parents pyproject.toml tests/run.sh tests/torch/*.py tests/torch/formats/* tests/bench/*.py client/torch/examples/*.py "$bundle"

for program; do
    install -D -s "$build/tests/$kind-$program" "$native/tests/$program"
done
install -s "$build"/tests/{bench-report,libpeer.so} "$native/tests"
install -s "$(ldd "$build/tests/$kind-values" | awk '/libcmocka/ {print $3}')" "$native/lib"

# The first images are enough.
mkdir "$bundle/fashion-mnist"
for file in "$FASHION_MNIST"/train-*.gz; do
    head -c 256K < <(zcat "$file" 2>/dev/null) | gzip >"$bundle/fashion-mnist/${file##*/}"
done

if [ "$kind" = sim ]; then
    cp -r "$build/tests/sim" "$native/tests"
    cp "$build"/tests/sim/libsyncbn-client.so.0 "$native/lib"
    cp -r tests/sim/python "$bundle/python/simulator"
    echo 'import simulator' >"$bundle/python/sitecustomize.py"
fi
install tests/cuda/gpu-check.sh "$bundle/run"
