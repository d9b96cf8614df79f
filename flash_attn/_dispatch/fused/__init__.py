"""Fake kernels, derivatives and vmap rules of the ops in csrc/host/ops/fused."""
