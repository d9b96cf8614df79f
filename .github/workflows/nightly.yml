name: Newest Composable Kernel

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compile:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        arch: [gfx90a, gfx942, gfx950]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          repository: ROCm/composable_kernel
          ref: develop
          path: build/newest-ck
          sparse-checkout: include
      - run: make .venv/requirements-run
      - run: tools/toolchain
      - run: tools/build code
        env:
          CK_DIR: build/newest-ck
          GPU_ARCHS: ${{ matrix.arch }}
