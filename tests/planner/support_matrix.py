"""Writes docs/support.md from the planner's answers and the manifest."""

from pathlib import Path

import torch

from flash_attn import explain
from flash_attn._kernels.architectures import AMD_ARCHS, ARCHITECTURES, NVIDIA_ARCHS, cards_of
from flash_attn._kernels.manifest import all_instances

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
COMMAND = "python -m tests.planner.support_matrix"

EMULATED = "Compiled machine code run by the [emulator](emulator.md); never on AMD hardware"
ON_HOPPER = "On Hopper with `FLASH_ATTN_BACKEND={}`, and [emulated](ptx_emulator.md); never on these cards"
COLUMNS = (*AMD_ARCHS, *NVIDIA_ARCHS, "cpu")

FP8 = {"page_size": 16, "seqlen_q": 1, "seqlen_k": 4096}
FEATURES = {
    "fp16": {"dtype": torch.float16},
    "bf16": {},
    "fp32": {"dtype": torch.float32},
    "Causal, windows, GQA": {"causal": True, "window_size": (512, 0), "heads_k": 2},
    "Ragged batches": {"varlen": True},
    "`attention_chunk`, `seqused_q`": {"attention_chunk": 512, "seqused_q": True},
    "Soft cap, ALiBi, dropout": {"softcap": 30.0, "alibi": True, "dropout_p": 0.1},
    "`attn_mask`, block masks": {"attn_mask": torch.bfloat16, "block_mask": True},
    "Gradients of `attn_mask` and `alibi_slopes`": {"attn_mask": torch.bfloat16, "bias_gradient": True},
    "Trees over a cache": FP8 | {"seqlen_q": 16, "qq_bias": True},
    "Deterministic": {"deterministic": True},
    "Head size 256": {"head_dim": 256},
    "Head size 512": {"head_dim": 512},
    "MLA, with `gather_kv_indices` too": FP8 | {"head_dim": 64, "head_dim_v": 512, "qv": True},
    "V head size of its own": {"head_dim": 192, "head_dim_v": 128},
    "Paged cache": {"page_size": 16},
    "FP8 cache, `float8_e4m3fn`": FP8 | {"kv_dtype": torch.float8_e4m3fn},
    "FP8 cache, `float8_e4m3fnuz`": FP8 | {"kv_dtype": torch.float8_e4m3fnuz},
}
SCHEMES = {
    '`*_fp8_func`, `quantization="fp8"`': "fp8",
    '`sageattn`, `quantization="sage"`': "sage",
    '`qk_format="mxfp4"`, `quantization="sage_mxfp4"`': "sage_mxfp4",
}
ENCODINGS = {"`float8_e4m3fn`": torch.float8_e4m3fn, "`float8_e4m3fnuz`": torch.float8_e4m3fnuz}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def passes(arch, query):
    forward, backward = (explain(arch, **query, backward=backward) for backward in (False, True))
    if forward.note:
        return "in 16 bits"
    return "both" if forward and backward else "forward" if forward else "no"


def fp8_inputs(arch, dtype):
    answer = explain(arch, dtype=dtype)
    return "no" if not answer.supported else "multiplied" if "quantised" in answer.kernels[0].name else "widened"


def by_architecture(title, rows, cell):
    """`rows` maps a label to the value that `cell(arch, value)` describes."""
    cells = [(label, *(cell(arch, value) for arch in COLUMNS)) for label, value in rows.items()]
    return table((title, *(f"`{arch}`" for arch in COLUMNS)), cells)


def buckets(arch):
    sizes = {
        (kernel.head_dim, kernel.head_dim_v)
        for kernel in all_instances()
        if kernel.arch in ARCHITECTURES[arch].lineage() and kernel.role == "forward" and not kernel.on_request
    }
    return ", ".join(str(qk) if qk == v else f"{qk}/{v}" for qk, v in sorted(sizes))


def devices(arch):
    rows = [ARCHITECTURES[name] for name in cards_of(arch)]
    names = [", ".join(row.cards.upper().split()) + f" (`{row.name}`)" * (len(rows) > 1) for row in rows]
    return f"{'AMD' if arch in AMD_ARCHS else 'NVIDIA'} {'; '.join(names)}"


def proof(arch):
    return EMULATED if arch in AMD_ARCHS else "On hardware" if arch == "sm90" else ON_HOPPER.format(arch)


def render():
    cards = [(f"`{arch}`", devices(arch), buckets(arch), proof(arch)) for arch in COLUMNS[:-1]]
    cards.append(("`cpu`", "Any 64-bit CPU", "any", "On x86-64 hardware"))
    return f"""# What runs where

This page is generated from the planner by `{COMMAND}`.

## Architectures

{table(("Architecture", "Devices", "Head-size buckets", "How it is verified"), cards)}

A call runs in the smallest bucket that holds its head sizes; 192/128 means 192 for Q and K with 128 for V. Any other
NVIDIA card from `sm80` on runs the kernels of `sm86`. All other cards get an error that names them.

## Features

Each cell says which passes have a kernel. Sinks and the gradient through the LSE work wherever the pass does.

{by_architecture("Feature", FEATURES, passes)}

## Below 16 bits

These take fp16, bf16 and fp32, in buckets of 64, 128 and 256, with the features above. The CPU rounds as the GPUs do,
and multiplies in higher precision. See [Below 16 bits](low_precision.md).

{by_architecture("Call", SCHEMES, lambda arch, scheme: passes(arch, {"quantization": scheme}))}

Inputs that are already FP8 have a forward pass only. A card multiplies its own encoding as it is, and widens the other.

{by_architecture("q, k and v", ENCODINGS, fp8_inputs)}

## Asking about one call

`flash_attn.explain` needs no GPU:

```python
import flash_attn

print(flash_attn.explain("gfx942:sramecc+:xnack-", head_dim=96, causal=True, backward=True))
```

## Running the conformance suite

| Back end | Command |
| --- | --- |
| The CPU, and the GPU if there is one | `pytest tests/conformance` |
| The GPU alone | `pytest tests/conformance -m gpu -n 8` |
| An emulated AMD architecture | `tools/emulate gfx942 pytest tests/conformance` |
| An emulated NVIDIA architecture | `tools/emulate sm90 pytest tests/conformance` |
| The PyTorch reference | `FLASH_ATTN_BACKEND=reference pytest tests/conformance` |
| NVIDIA's memory checker | `compute-sanitizer pytest tests/conformance -m "gpu and small"` |

`tests/low_precision` runs the same way, except on the reference, which does not quantize.

The memory checker sees each tensor's bounds only with `PYTORCH_NO_CUDA_MEMORY_CACHING=1`.

A case whose kernel is missing from a filtered build is skipped; `--require-kernels` makes it fail. `--kernel REGEX`
keeps the cases that use a matching kernel.

Results are compared with float64. The largest and the RMS error may be twice those of plain PyTorch in the same dtype
(three times for gradients), plus 1e-5. Plain PyTorch's error counts as at least one rounding of the result, and its
backward pass starts from the rounded output, as the kernels' does. The LSE must be right to about 1e-4.
"""


if __name__ == "__main__":
    PAGE.write_text(render())
