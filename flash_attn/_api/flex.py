"""PyTorch's flex_attention, on these kernels."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, with its layout and results. It needs no torch.compile.

    Args:
        query, key, value: (batch, heads, length, head size). The batch size of key and value may be 1.
        score_mod: score_mod(score, batch, head, q_idx, kv_idx) gives the new value of a scaled score. It is compiled on
            its first use. The tensors that it captures get their gradients.
        block_mask: any BlockMask, such as one from create_block_mask. Hidden blocks are skipped.
        scale: 1 / sqrt(head size) by default.
        enable_gqa: lets key and value have fewer heads than query.
        kernel_options: hints for PyTorch's own kernels, which change no result. These kernels have no use for them.

    Returns:
        out; (out, lse) with return_lse; or (out, AuxOutput) with return_aux.
    """
    from flash_attn._flex.attention import attend_flexibly  # It imports Dynamo, which takes a second.

    return attend_flexibly(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux)
