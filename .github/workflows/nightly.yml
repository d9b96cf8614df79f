name: Newest Composable Kernel

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  architectures:
    runs-on: ubuntu-24.04
    outputs:
      amd: ${{ steps.table.outputs.amd }}
    steps:
      - uses: actions/checkout@v4
      - id: table
        shell: python
        env:
          PYTHONPATH: flash_attn/_kernels
        run: |
          import json, os
          from architectures import AMD_ARCHS
          with open(os.environ["GITHUB_OUTPUT"], "a") as outputs:
              print(f"amd={json.dumps(AMD_ARCHS)}", file=outputs)

  compile:
    needs: architectures
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        arch: ${{ fromJSON(needs.architectures.outputs.amd) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          repository: ROCm/rocm-libraries
          ref: develop
          path: build/newest-ck
          sparse-checkout: projects/composablekernel/include
      - run: make .venv/requirements-run
      - run: tools/toolchain
      - run: tools/build code
        env:
          CK_DIR: build/newest-ck/projects/composablekernel
          GPU_ARCHS: ${{ matrix.arch }}
