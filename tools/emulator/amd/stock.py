"""Runs Composable Kernel's stock attention kernels (head size 128, no mask), as witnesses and baselines.

Tensors are contiguous, (heads, length, 128), with lengths that are multiples of 128. Each instance takes a
minute or more to compile, once.
"""

import functools
import subprocess
import sys
from pathlib import Path

import torch

from tools.build_support.common import locked
from tools.build_support.composable_kernel import baselines

from .library import Library

DRIVER = Path(__file__).with_suffix(".hip")
# The instances that CK's own dispatch picks for long queries. Past 256 keys, gfx950's backward has another tile.
PATTERNS = {
    ("fwd", "gfx9"): "b128x128x32x*_qr_async_vr_psddv_nlogits_nbias_nmask_lse_ndropout_nskip_nsquant_ntrload",
    ("fwd", "gfx950"): "b128x64x32x*_vr_npad_nlogits_nbias_nmask_lse_ndropout_nskip_nsquant_trload",
    ("fwd", "gfx12"): "b64x64x32x*_qr_vr_npad_nlogits_nbias_nmask_lse_ndropout_nskip_nsquant_ntrload",
    ("bwd", "gfx9"): "b16x128x128x*_npad_nbias_ndbias_nmask_ndropout_ndeterministic_ntrload",
    ("bwd", "gfx950"): "b32x128x128x*_npad_nbias_ndbias_nmask_ndropout_ndeterministic_trload",
    ("bwd", "gfx12"): "b16x64x128x*_npad_nbias_ndbias_nmask_ndropout_ndeterministic_ntrload",
}
# The generator's name for each architecture. It has no kernels for gfx11.
FAMILIES = {"gfx90a": "gfx9", "gfx942": "gfx9", "gfx950": "gfx950", "gfx1200": "gfx12", "gfx1201": "gfx12"}


def forward(arch: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = torch.full_like(q, torch.nan), torch.full(q.shape[:2], torch.nan)
    _library(arch, "fwd", q.dtype).call("forward", q, k, v, out, lse, *q.shape[:2], k.shape[1])
    return out, lse


def backward(
    arch: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    dout: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Runs the main kernel of the three; dQ comes back as its fp32 accumulator."""
    delta = (out.float() * dout.float()).sum(-1)
    gradients = torch.zeros(q.shape), torch.full_like(k, torch.nan), torch.full_like(v, torch.nan)
    _library(arch, "bwd", q.dtype).call("backward", q, k, v, lse, dout, delta, *gradients, *q.shape[:2], k.shape[1])
    return gradients


@functools.cache
def _library(arch: str, direction: str, dtype: torch.dtype) -> Library:
    checkout = baselines() / "3rdparty" / "composable_kernel"
    example = checkout / "example" / "ck_tile" / "01_fmha"
    family = FAMILIES[arch]
    folder = baselines() / "generated" / f"{family}-{direction}"
    with locked(folder):
        if not (folder / "complete").exists():
            options = ["--targets", arch, "--direction", direction, "--receipt", "2", "--optdim", "128"]
            subprocess.run([sys.executable, example / "generate.py", *options, "--output_dir", folder], check=True)
            (folder / "complete").touch()
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    (instance,) = folder.glob(f"fmha_{direction}_d128_{name}_batch_{PATTERNS[direction, family]}_{family}.cpp")
    flags = [f'-DINSTANCE="{instance}"', f"-DBACKWARD={int(direction == 'bwd')}", "-DCK_TILE_FMHA_FWD_FAST_EXP2=1"]
    flags += [f"-I{checkout / 'include'}", f"-I{example}", f"-DFAMILY={family}_t", "-DNDEBUG", "-w"]
    flags += ["-fgpu-flush-denormals-to-zero", "-Xarch_host", "-O0"]
    # The instance's own launcher, which times kernels with HIP events, is unused: let the linker drop it.
    flags += ["-ffunction-sections", "-fvisibility=hidden", "-Wl,--gc-sections"]
    # The forward passes barriers with LDS reads outstanding; the backward's waves all store the same row statistics.
    return Library(arch, [DRIVER], flags, tolerate_races=True)
