name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag matches the version
        run: |
          version=$(make version)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but syncbn.h has version $version. Use the tag v$version."
            exit 1
          fi

  ci:
    needs: version
    uses: ./.github/workflows/ci.yml

  weekly:
    needs: version
    uses: ./.github/workflows/weekly.yml

  portable:
    needs: version
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the wheel, the RPM packages and the image
        run: |
          make wheel rpm image
          mkdir dist
          cp build/wheel/*.whl build/rpm/*.rpm build/image/*.oci.tar packaging/kubernetes.yml dist
      - uses: actions/upload-artifact@v4
        with:
          name: portable
          path: dist
          if-no-files-found: error

  debian:
    needs: version
    runs-on: ubuntu-24.04
    # These packages use the system's libraries, so they suit only the release that builds them.
    container: debian:12
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the Debian packages, with the toolchain's nvcc
        run: |
          make toolchain
          make deb NVCC="$PWD/build/toolchain/bin/nvcc"
      - uses: actions/upload-artifact@v4
        with:
          name: debian
          path: build/deb/*.deb
          if-no-files-found: error

  release:
    needs: [ci, weekly, portable, debian]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Attach the files to the tag's release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- * >SHA256SUMS
          gh release view "$GITHUB_REF_NAME" >/dev/null ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes "CHANGELOG.md lists the changes."
          gh release upload "$GITHUB_REF_NAME" --clobber ./*
