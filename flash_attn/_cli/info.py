"""Show what is built, and which kernels a call would get on this device or on any other architecture."""

import argparse
from dataclasses import replace

import torch

from flash_attn import explain
from flash_attn._api.explain import SCHEMES, arch_of
from flash_attn._cli import arguments, machine
from flash_attn._dispatch import library
from flash_attn._kernels.architectures import find_architecture, supported_cards

DTYPES = arguments.DTYPES | {"e4m3": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", type=_card, help="such as cpu, sm90, gfx942 or mi300x; by default, the device's")
    arguments.add_device(parser)
    add("--shape", type=arguments.shape, default="1x4096x16x128", help=arguments.SHAPE_HELP)
    add("--head-dim-v", type=arguments.positive, metavar="D", help="V's own head size")
    add("--dtype", choices=DTYPES, default="bf16")
    add("--quantization", choices=SCHEMES)
    add("--page-size", type=arguments.positive, metavar="KEYS", help="read K and V through a block table")
    for flag in ("causal", "varlen", "softcap", "alibi", "dropout", "deterministic"):
        add(f"--{flag}", action="store_true")
    add("--kernels", action="store_true", help="only list the GPU kernels that are built")


def run(options: argparse.Namespace) -> int:
    if options.kernels:
        for kernel in library.build_info().kernels:
            print(kernel)
        return 0
    arch, case = options.arch or arch_of(options.device), replace(options.shape, causal=options.causal)
    print(f"{machine.description()}\n\n{case.label()}, {options.dtype}, on {_describe(arch)}:")
    for name in ("forward", "backward"):
        answer = explain(
            arch,
            **{size: getattr(case, size) for size in ("batch", "seqlen_q", "seqlen_k", "heads", "heads_k", "head_dim")},
            head_dim_v=options.head_dim_v,
            dtype=DTYPES[options.dtype],
            quantization=options.quantization,
            causal=options.causal,
            softcap=float(options.softcap),
            alibi=options.alibi,
            dropout_p=0.1 * options.dropout,
            varlen=options.varlen,
            page_size=options.page_size,
            deterministic=options.deterministic,
            backward=name == "backward",
        )
        print(f"{name:<12} " + ("; ".join(str(answer).splitlines()) if answer else f"no kernel: {answer.reason}"))
    return 0


def _card(name: str) -> str:
    if name != "cpu" and find_architecture(name) is None:
        raise argparse.ArgumentTypeError(f"there are no kernels for {name}; supported are cpu, {supported_cards()}")
    return name


def _describe(card: str) -> str:
    architecture = find_architecture(card)
    if architecture is None:
        return card
    facts = f"waves of {architecture.wave_size}, {architecture.shared_kb} KB of shared memory a block"
    return f"{card} ({architecture.name}: {facts})"
