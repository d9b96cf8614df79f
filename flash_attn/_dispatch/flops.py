"""FlopCounterMode's formulas. As for PyTorch's own attention, every score counts, whether or not it is masked."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from flash_attn._dispatch.backward import bwd_with_bias, private_bwd


def _readable(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor.is_meta and not is_fake(tensor)


def _lengths(given: dict[str, Any], side: str, batch: int, rows: Any) -> list[Any]:
    """Each sequence's queries or keys, of at most `rows`. Where the tensors hold no values, the most there can be."""
    boundaries, used = given.get(f"cu_seqlens_{side}"), given.get(f"seqused_{side}")
    lengths = [given.get(f"max_seqlen_{side}") or rows] * batch
    if _readable(boundaries):
        lengths = given[f"cu_seqlens_{side}"].clamp(min=0).cummax(0).values.diff().clamp(max=rows).tolist()
    if _readable(used):
        lengths = given[f"seqused_{side}"].clamp(0, rows).tolist()
    return lengths


def _scores(given: dict[str, Any], q: Tensor, k: Tensor) -> Any:
    boundaries, table = given.get("cu_seqlens_q"), given.get("block_table")
    rows_k = k.shape[-3] * (1 if table is None else table.shape[1])
    if boundaries is None and given.get("seqused_q") is None and given.get("seqused_k") is None:
        return q.shape[0] * q.shape[1] * q.shape[2] * rows_k
    batch = q.shape[0] if boundaries is None else boundaries.shape[0] - 1
    keys = _lengths(given, "k", batch, rows_k)
    if "k_cache" in given and given.get("k") is not None and _readable(given["seqused_k"]):
        appended = _lengths({"cu_seqlens_k": given["cu_seqlens_k_new"]}, "k", batch, given["k"].shape[-3])
        keys = [cached + new for cached, new in zip(keys, appended, strict=True)]
    queries = _lengths(given, "q", batch, q.shape[-3])
    return q.shape[-2] * sum(len_q * len_k for len_q, len_k in zip(queries, keys, strict=True))


def flops_per_score(head_dim: int, head_dim_v: int, backward: bool) -> int:
    # The backward pass makes the scores again, and then dP, dV, dQ and dK.
    return 2 * (3 * head_dim + 2 * head_dim_v if backward else head_dim + head_dim_v)


def count_flops(op: Any, backward: bool) -> None:
    """Registers the formula for an op whose arguments have the names of fwd's."""
    defaults = {argument.name: argument.default_value for argument in op.default._schema.arguments}

    @register_flop_formula(op, get_raw=True)
    def formula(*arguments: Any, out_val: Any = None, **keywords: Any) -> Any:
        given = defaults | dict(zip(defaults, arguments, strict=False)) | keywords
        q, k, v = given["q"], given.get("k_cache", given["k"]), given.get("v_cache", given["v"])
        listed = given.get("gather_kv_indices")
        scores = _scores(given, q, k) if listed is None else listed.numel() * q.shape[-2]
        channels = q.shape[-1] + (0 if given.get("qv") is None else v.shape[-1])
        return flops_per_score(channels, v.shape[-1], backward) * scores


for _op in (torch.ops.flash_attn.fwd, torch.ops.flash_attn._fwd_into, torch.ops.flash_attn._fwd_kvcache):
    count_flops(_op, backward=False)
for _op in (private_bwd.overloadpacket, bwd_with_bias.overloadpacket, torch.ops.flash_attn._bwd_into):
    count_flops(_op, backward=True)
