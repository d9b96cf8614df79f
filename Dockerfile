# An image with the kernels prebuilt. docs/install.md gives the build and run commands, for AMD and for NVIDIA.
ARG BASE_IMAGE=rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0

FROM ${BASE_IMAGE} AS builder
# Every Instinct and Radeon that has kernels.
ARG GPU_ARCHS=amd
ARG MAX_JOBS=""
ARG REVISION=unknown
# Some bases keep torch in the system's Python.
ENV PIP_BREAK_SYSTEM_PACKAGES=1
RUN python3 -m pip install --no-cache-dir ninja==1.13.0 setuptools==80.9.0
WORKDIR /source
COPY . .
RUN printf '%s\n' "${REVISION}" > REVISION && tools/wheel /wheels

FROM ${BASE_IMAGE}
RUN --mount=type=bind,from=builder,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir --break-system-packages einops==0.8.2 ninja==1.13.0 \
    && python3 -m pip install --no-cache-dir --break-system-packages --force-reinstall --no-deps /wheels/*.whl \
    && python3 -m flash_attn selftest --device cpu --dtype bf16
CMD ["python3", "-m", "flash_attn", "selftest"]
