"""Compiles kernels for one block into a folder. Triton alone decides which lane holds what.

All matrices are contiguous and 64 x 64. Each kernel writes its last argument.
"""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def tile(first):
    return first + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]


@triton.jit
def gemm(a, b, c):
    tl.store(tile(c), tl.dot(tl.load(tile(a)), tl.load(tile(b)).T))


@triton.jit
def attention(q, k, v, out):
    scores = tl.dot(tl.load(tile(q)), tl.load(tile(k)).T) / 8
    p = tl.exp(scores - tl.max(scores, 1)[:, None])
    tl.store(tile(out), tl.dot(p.to(v.dtype.element_ty), tl.load(tile(v))) / tl.sum(p, 1)[:, None])


@triton.jit
def group_sums(values, size: tl.constexpr):
    groups = tl.reshape(values, 64, 64 // size, size)
    return tl.reshape(tl.broadcast_to(tl.sum(groups, 2, keep_dims=True), groups.shape), 64, 64)


@triton.jit
def sums(x, out):
    values = tl.load(tile(x))
    groups = group_sums(values, 4) + group_sums(values, 16) + group_sums(values, 32)
    tl.store(tile(out), groups + tl.sum(values, 1)[:, None] + tl.max(values, 0)[None, :] + tl.cumsum(values, 1))


def write(arch, name, kernel, *pointees):
    signature = {argument: f"*{pointee}" for argument, pointee in zip(kernel.arg_names, pointees, strict=True)}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature),
        GPUTarget("hip", arch, 64 if arch == "gfx942" else 32),
        {"num_warps": 4},
    )
    Path(sys.argv[1], f"{arch}-{name}.co").write_bytes(compiled.asm["hsaco"])


for arch in ("gfx1100", "gfx1201"):
    write(arch, "fp16", gemm, "fp16", "fp16", "fp32")
    write(arch, "bf16", gemm, "bf16", "bf16", "fp32")
    write(arch, "int8", gemm, "i8", "i8", "i32")
    write(arch, "attention", attention, "bf16", "bf16", "bf16", "fp32")
    write(arch, "sums", sums, "i32", "i32")
write("gfx1201", "e4m3", gemm, "fp8e4nv", "fp8e4nv", "fp32")
write("gfx942", "sums", sums, "i32", "i32")
