name: Wheel and image

on:
  push:
    tags: ["*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  image:
    # The bases need more disk than a hosted runner has.
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: rocm
            arguments: ""
          - name: cuda
            arguments: >-
              --build-arg BASE_IMAGE=pytorch/pytorch:2.10.0-cuda13.0-cudnn9-devel
              --build-arg GPU_ARCHS=nvidia
    env:
      ARGUMENTS: ${{ matrix.arguments }}
      IMAGE: flash-attn-${{ matrix.name }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the wheel, check it, and build the image
        run: |
          read -ra arguments <<< "$ARGUMENTS --build-arg REVISION=$GITHUB_SHA"
          docker build "${arguments[@]}" --target builder --tag "$IMAGE-builder" .
          docker build "${arguments[@]}" --tag "$IMAGE" .
      - name: Copy the wheel out
        run: |
          container=$(docker create "$IMAGE-builder")
          docker cp "$container:/wheels" dist
          docker rm "$container"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.name }}
          path: dist/*.whl
