"""Finds the kernels for a score function: it asks the planner which instances a call needs, and compiles those."""

import ctypes
import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flash_attn._api.explain import arch_of, explain
from flash_attn._dispatch import library as op_library
from flash_attn._dispatch.options import Options
from flash_attn._flex.program import FLOAT, Closure, Node, Program
from flash_attn._flex.source import function_source
from flash_attn._kernels import flags, toolkits
from flash_attn._kernels.generate import instance_source
from flash_attn._kernels.headers import interface_digest
from flash_attn._kernels.manifest import Feature, Instance, all_instances
from flash_attn._kernels.on_demand import Recipe, Source, library_for
from flash_attn._kernels.settings import BuildError
from flash_attn._kernels.torch_setup import ask_torch

_ONE = Node("constant", FLOAT, value=1)

Wanted = tuple[str, bool, tuple[str, ...]]  # A program's text, whether the pass is the backward one, and its instances.
_loaded: dict[Wanted, int] = {}


def kernels_for(score: Closure, q: Tensor, k: Tensor, v: Tensor, options: Options, backward: bool) -> int:
    """The address of a pass's CompiledKernels. A forward pass that must compile also starts its backward pass's."""

    def wanted(backward: bool) -> Wanted:
        names = _planned(q, k, v, options, backward, bool(score.program.learned))
        # The CPU's one library serves both passes.
        return score.text, backward if names else score.program.derivative is not None, names

    first = wanted(backward)
    if first not in _loaded:
        with op_library.checks_only():  # A bad call must not wait for a compiler.
            torch.ops.flash_attn.fwd.default(q, k, v, *options)
        passes = list({first, first if score.program.derivative is None else wanted(True)})
        try:
            with ThreadPoolExecutor(len(passes)) as pool:
                paths = list(pool.map(library_for, [_recipe(score.program, *each[1:]) for each in passes]))
        except BuildError as error:
            remedy = re.sub(r", or set GPU_ARCHS=cpu.*", "", str(error))
            raise RuntimeError(f"flash_attn compiles a score_mod on its first use, but {remedy}") from None
        _loaded.update(zip(passes, map(_load, paths), strict=True))
    return _loaded[first]


def _planned(q: Tensor, k: Tensor, v: Tensor, options: Options, backward: bool, learns: bool) -> tuple[str, ...]:
    """The instances' names; none on the CPU."""
    arch = arch_of(q.device)
    if arch == "cpu":
        return ()
    batch, seqlen_q, heads, head_dim = q.shape
    masked = options.block_mask is not None
    return _ask_planner(
        arch, dtype=q.dtype, kv_dtype=k.dtype, batch=batch, seqlen_q=seqlen_q, seqlen_k=k.shape[1], heads=heads,
        heads_k=k.shape[2], head_dim=head_dim, head_dim_v=v.shape[-1], softmax_scale=options.softmax_scale,
        deterministic=options.deterministic, block_mask=masked, partial_blocks=masked, backward=backward,
        bias_gradient=learns,
    )  # fmt: skip


@functools.lru_cache(maxsize=256)
def _ask_planner(arch: str, **call: Any) -> tuple[str, ...]:
    plan = explain(arch, softcap=1.0, **call)  # The planner counts the function as a soft cap too.
    if not plan:
        raise RuntimeError(f"flash_attn: {plan.reason}")
    return tuple(kernel.name for kernel in plan.kernels)


@functools.cache
def _load(path: Path) -> int:
    entry = ctypes.CDLL(str(path)).flash_attn_compiled_kernels
    entry.restype = ctypes.c_void_p
    return entry()


def _recipe(program: Program, backward: bool, names: tuple[str, ...]) -> Recipe:
    if op_library.build_record().get("interface", interface_digest()) != interface_digest():
        raise BuildError(f"{op_library.PATH} was built from other sources than those beside it; build it again")
    function = function_source(program, backward)
    description = f"a score_mod for {' and '.join(names) or 'the CPU'}"
    if not names:
        command = [*toolkits.find_host_compiler(), *flags.COMMON_FLAGS, *flags.HOST_FLAGS, "-fwrapv", "-fno-math-errno"]
        source = Source("function.cpp", f'{function}#include "on_demand/cpu_library.h"\n', command)
        return Recipe(description, [source], [], op_library.PATH)

    instances = [instance for instance in all_instances() if instance.name in names]
    hip = instances[0].architecture.vendor == "amd"
    # tools/emulate names the compiler that tools/toolchain has set up.
    last_resort = os.environ.get("FLASH_ATTN_HIP_TOOLCHAIN")
    toolkit = (
        toolkits.find_hip(ask_torch(), Path(last_resort) if last_resort else None) if hip else toolkits.find_cuda()
    )

    def source_for(name: str, text: str, own_flags: list[str], instance: Instance) -> Source:
        language = ["-x", "hip" if hip else "cu"]
        return Source(
            f"{name}.cpp", text, [str(toolkit.compiler), *own_flags, *toolkit.arch_flags([instance.arch]), *language]
        )

    main = f'{function}#include "on_demand/gpu_library.h"\n'
    sources = [source_for("function", main, flags.portable_flags(toolkit), instances[0])]
    for instance in instances:
        features = _features(instance, program, backward)
        prologue = '#include "on_demand/gpu_gradients.h"\n' if Feature.BIAS_GRADIENT in features else ""
        text = function + prologue + instance_source(instance, features)
        sources.append(source_for(instance.name, text, flags.instance_flags(toolkit, instance), instance))
    return Recipe(description, sources, toolkit.link_flags, op_library.PATH, uses_ck=hip)


def _features(instance: Instance, program: Program, backward: bool) -> Feature:
    """The function takes the place of every stage. As for those, SOFT_CAP tells a kernel that there is a derivative."""
    features = instance.features & Feature.TILE_MASK | Feature.ANY_SCALE | Feature.SCORE_FUNCTION
    if backward and program.derivative is not None and program.nodes[program.derivative] != _ONE:
        features |= Feature.SOFT_CAP
    return features | Feature.BIAS_GRADIENT if instance.role == "backward" and program.learned else features
