"""The problems on which kernels are compared: one head and one block of rows, against a sequence of any length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flash_attn._kernels.manifest import Feature, Instance, all_instances

from . import api, assembly, stock
from .main_loop import Workload

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
}
PAGE_SIZE = 16
SOFTCAP = 30.0
LSE = 8.0  # A backward's counts do not depend on its values, so it needs no forward run.


class Pass(NamedTuple):
    """A kernel of an instance: a block keeps `rows` of one side, and takes the other side's in steps of `tile`."""

    name: str
    instance: Instance
    loops_over_queries: bool
    rows: int
    tile: int


def passes(instance: Instance) -> list[Pass]:
    name, block_q, block_k = instance.name, instance.block_q, instance.block_k
    if instance.role == "backward" and not instance.writes_dq:
        return [Pass(name, instance, True, block_k, block_q)]
    if instance.role.endswith("backward"):  # The pass for dQ turns the other's tile round.
        dq_rows = instance.options.get("dq_rows", block_k)
        return [
            Pass(f"{name} dkv", instance, True, block_k, block_q),
            Pass(f"{name} dq", instance, False, dq_rows, block_q),
        ]
    return [Pass(name, instance, False, block_q, block_k)]


def of_pass(kernel: Pass, causal: bool = False) -> Workload:
    """Goes through the installed functions and ops, so it needs the environment of tools/emulate."""
    import flash_attn

    instance, loops_over_queries, rows = kernel.instance, kernel.loops_over_queries, kernel.rows
    dtype, scheme = (torch.bfloat16, instance.dtype) if instance.quantized else (DTYPES[instance.dtype], None)
    softcap = SOFTCAP if _needs_softcap(instance) else 0.0
    latent = Feature.LATENT in instance.features
    head_dim = instance.head_dim + instance.head_dim_v * latent

    def call(length: int) -> None:
        queries, keys = (length, rows) if loops_over_queries else (rows, length)
        tokens, heads = (1, queries) if instance.role == "decode" else (queries, 1)
        q = _random(0, 1, tokens, heads, head_dim).to(dtype)
        k, v = (
            _random(1, 1, keys, 1, head_dim).to(dtype),
            _random(2, 1, keys, 1, instance.head_dim_v).to(dtype),
        )
        masks = _masks(instance, queries, keys)
        if "backward" in instance.role:
            out = _random(3, 1, tokens, 1, instance.head_dim_v).to(dtype)
            # These are the first keys of a square causal problem: the diagonal starts at the first query.
            mask = {"window_right": max(queries - keys, 0)} if causal else {}
            deterministic = instance.deterministic or instance.role == "backward_dq"
            lse = torch.full((1, 1, tokens), LSE)
            torch.ops.flash_attn.bwd(
                out,
                q,
                k,
                v,
                out,
                lse,
                softcap=softcap,
                deterministic=deterministic,
                quantization=scheme,
                **mask,
                **masks,
            )
        elif scheme:
            torch.ops.flash_attn.fwd(q, k, v, causal=causal, softcap=softcap, quantization=scheme)
        elif instance.paged or instance.role == "decode":
            k, v = (cache.view(-1, PAGE_SIZE, *cache.shape[2:]).to(DTYPES[instance.kv_dtype]) for cache in (k, v))
            v = k[..., : instance.head_dim_v] if latent else v
            table = torch.arange(len(k), dtype=torch.int32)[None]
            flash_attn.flash_attn_with_kvcache(
                q, k, v, cache_seqlens=keys, block_table=table, causal=causal, softcap=softcap, num_splits=1
            )
        else:
            flash_attn.flash_attn_with_kvcache(q, k, v, causal=causal, softcap=softcap, num_splits=1, **masks)

    mangled = f"{len(instance.name)}{instance.name}E"
    if kernel.name != instance.name:
        mangled += f"Lb{int(loops_over_queries)}E"  # The second argument of its traits.
    length = max(min(512, 16 * kernel.tile), 8 * kernel.tile)
    sweeps = instance.options.get("sweeps", instance.options.get("key_sweeps", 1) if loops_over_queries else 1)
    return Workload(kernel.name + " causal" * causal, rows, _recorded(call, mangled), length, sweeps)


def _needs_softcap(instance: Instance) -> bool:
    """Whether a call without one would go to a plain instance. A masked instance gets a mask instead."""
    plain = instance.name.replace("_general", "")
    return instance.general and plain != instance.name and any(each.name == plain for each in all_instances())


def _masks(instance: Instance, queries: int, keys: int) -> dict[str, Any]:
    """A float mask if the instance takes one, or else a boolean one that hides nothing."""
    if Feature.TILE_MASK not in instance.features:
        return {}
    dtype = DTYPES[instance.dtype] if Feature.BIAS in instance.features else torch.bool
    return {"attn_mask": torch.ones(queries, keys, dtype=dtype)}


def assembly_forward(arch: str) -> Workload:
    def run(keys: int) -> api.Profile:
        q, k, v = (
            _random(i, 1, rows, 1, 128).bfloat16() for i, rows in enumerate((assembly.QUERIES_PER_BLOCK, keys, keys))
        )
        return assembly.forward(arch, q, k, v)[-1]

    return Workload("AMD assembly forward bf16 d128", assembly.QUERIES_PER_BLOCK, run)


def stock_forward(arch: str) -> Workload:
    def call(keys: int) -> None:
        stock.forward(arch, *(_random(i, 1, rows, 128).bfloat16() for i, rows in enumerate((128, keys, keys))))

    return Workload("CK stock forward bf16 d128", 128, _recorded(call))


def stock_backward(arch: str) -> Workload:
    def call(queries: int) -> None:
        q, k, v = (_random(i, 1, rows, 128).bfloat16() for i, rows in enumerate((queries, 128, 128)))
        stock.backward(arch, q, k, v, q, torch.full((1, queries), LSE), q)

    return Workload("CK stock backward bf16 d128", 128, _recorded(call))


def _random(seed: int, *shape: int) -> torch.Tensor:
    """A longer sequence starts with the shorter one, since a kernel may branch on its data."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _recorded(call: Callable[[int], None], name_part: str = "") -> Callable[[int], api.Profile]:
    def run(length: int) -> api.Profile:
        with api.recording() as profiles:
            call(length)
        chosen = [profile for profile in profiles if name_part in profile.kernel.name]
        if not chosen:
            raise RuntimeError(f"the call ran {[profile.kernel.name for profile in profiles]}, and not {name_part}")
        return max(chosen, key=lambda profile: profile.executed)

    return run
