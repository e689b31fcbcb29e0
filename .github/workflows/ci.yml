name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # .ci/run installs Debian 12's packages. Ubuntu has other versions, and its Chromium is a snap.
    container:
      image: python:3.11-bookworm
      # --init reaps the orphans of the processes that tests kill.
      # Data loaders pass tensors through /dev/shm, which has only 64 MB by default.
      options: --init --shm-size=2g
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v6
        with:
          node-version: 20
      # This only puts micromamba on the PATH. .ci/run installs the programs with it.
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: .ci/run
        env:
          # The CPU build. PyPI's build brings several GB of CUDA libraries to the runner's small disk.
          TORCH: torch==2.13.0+cpu --extra-index-url https://download.pytorch.org/whl/cpu
