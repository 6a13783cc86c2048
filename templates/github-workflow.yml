# Written by `torchkiln init --ci github`. Set the repository variable TORCHKILN_PACKAGE to torchkiln's git URL or wheel.
name: image

on:
  push:
    branches: [main, master]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  image:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
          submodules: recursive
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The runner has about 20 GB free, and a build needs about as much.
      - name: Make room for the build
        run: sudo rm -rf /usr/share/{dotnet,swift} /usr/local/{lib/android,.ghcup} /opt/ghc /opt/hostedtoolcache/CodeQL
      - name: Install torchkiln
        env:
          PACKAGE: ${{ vars.TORCHKILN_PACKAGE }}
        run: pip install "${PACKAGE:?set the repository variable TORCHKILN_PACKAGE}"
      - run: torchkiln render --check
      - run: torchkiln build --locked
      - run: torchkiln verify
      - name: Push
        if: github.event_name != 'pull_request'
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          torchkiln push --registry "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" | tee -a "$GITHUB_STEP_SUMMARY"
