name: images

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cells:
    runs-on: ubuntu-24.04
    outputs:
      cells: ${{ steps.list.outputs.cells }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make builder
      - id: list
        run: echo "cells=$(.venv/bin/torchkiln list --json | jq -c 'map(.name)')" >>"$GITHUB_OUTPUT"

  image:
    needs: cells
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.cells.outputs.cells) }}
    env:
      CELL: ${{ matrix.cell }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The system disk has about 20 GB free, and both flavours need 30 GB at the peak.
      - name: Make room for the build
        run: |
          sudo rm -rf /usr/share/{dotnet,swift} /usr/local/{lib/android,.ghcup,share/powershell} /opt/ghc /usr/lib/jvm \
            /opt/hostedtoolcache/CodeQL
          docker image prune --all --force
          if mountpoint --quiet /mnt; then
            sudo install --directory --owner "$USER" /mnt/torchkiln
            echo TORCHKILN_CACHE=/mnt/torchkiln >>"$GITHUB_ENV"
          fi
          df -h / /mnt
      - run: make builder
      - name: Log in
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      # Both flavours in one job, since dev is built on runtime's layers.
      - name: Build, verify and push
        run: |
          for flavor in runtime dev; do
            .venv/bin/torchkiln build "$CELL" --flavor "$flavor"
            .venv/bin/torchkiln verify "$CELL" --flavor "$flavor"
            .venv/bin/torchkiln push "$CELL" --flavor "$flavor" --registry "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}"
          done
          jq '.images |= map(select(.cell == env.CELL))' images/digests.json >pushed.json
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.cell }}
          path: |
            pushed.json
            lockfiles/${{ matrix.cell }}/
            sbom/

  digests:
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: cells
      - name: Join the cells' records into one file
        run: |
          jq --slurp '{format: 1, images: [.[].images[]] | reverse | unique_by(.reference)}' \
            <(cat images/digests.json 2>/dev/null) cells/*/pushed.json >digests.json
      - uses: actions/upload-artifact@v4
        with:
          name: digests
          path: digests.json
      # For `torchkiln verify --digests`.
      - name: Publish it with the release
        if: github.ref_type == 'tag'
        env:
          GH_TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1 || gh release create "$GITHUB_REF_NAME" --verify-tag --notes ""
          gh release upload "$GITHUB_REF_NAME" digests.json --clobber
