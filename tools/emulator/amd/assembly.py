"""Runs AMD's hand-written assembly attention forward (bf16, head size 128), a witness and a baseline."""

import struct
from pathlib import Path

import torch

from tools.build_support.composable_kernel import baselines

from . import api

ARCHS = ("gfx942", "gfx950")
QUERIES_PER_BLOCK = 256
THREADS = 512


def code_path(arch: str, causal: bool) -> Path:
    stem = "fwd_hd128_bf16_causal" if causal else "fwd_hd128_bf16"
    name = f"MI300/{stem}_rtne.co" if arch == "gfx942" else f"{stem}.co"
    return baselines() / "hsa" / arch / "fmha_v3_fwd" / name


def forward(
    arch: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False
) -> tuple[torch.Tensor, torch.Tensor, api.Profile]:
    """Takes (batch, length, heads, 128) tensors; returns the output, the LSE and the launch's profile."""
    batch, queries, heads, head_dim = q.shape
    out = torch.full_like(q, torch.nan)
    lse = torch.full((batch, heads, queries), torch.nan)

    def strides(tensor: torch.Tensor) -> list[int]:
        return [tensor.stride(axis) * tensor.element_size() for axis in (1, 2, 0)]

    row, head, sequence = strides(q)
    work_order = 3 if causal and heads % 8 else 5
    # The fields of `fmha_fwd_v3_args`, each in a slot of 16 bytes.
    fields = [tensor.data_ptr() for tensor in (out, q, k, v, lse)]
    fields += [int.from_bytes(struct.pack("<f", head_dim**-0.5), "little")]
    fields += [queries, row, QUERIES_PER_BLOCK * row, head, sequence, heads // k.shape[2], *strides(k)]
    fields += [work_order, 1, k.shape[1], head_dim, head_dim, heads, *strides(v), *strides(out)]
    fields += [0, 0, lse.stride(1) * lse.element_size(), 0, 0]
    arguments = b"".join(field.to_bytes(16, "little") for field in fields)

    code = code_path(arch, causal).read_bytes()
    # A causal block takes a tile from each end of the sequence.
    blocks = -(-queries // (QUERIES_PER_BLOCK * (2 if causal else 1)))
    name = api.kernels(code)[0].name
    profile = api.run(
        code, name, (blocks, heads, batch), (THREADS,), arguments, reads=(q, k, v), writes=(out, lse), profile=True
    )
    return out, lse, profile
