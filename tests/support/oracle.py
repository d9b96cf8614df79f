"""Attention written out in full, sharing no code with the product.

In float64 this is the truth. With `rounding`, it is what plain PyTorch computes in that dtype: every operation
accumulates in fp32 and rounds its result, in both passes.
"""

import torch


def visible_keys(len_q, len_k, causal=False, window=(-1, -1), device="cpu", chunk=0):
    """(len_q, len_k) booleans, aligned at the bottom right."""
    left, right = window[0], 0 if causal else window[1]
    distance = _distance(len_q, len_k, device)
    visible = torch.ones_like(distance, dtype=torch.bool)
    if left >= 0:
        visible &= distance >= -left
    if right >= 0:
        visible &= distance <= right
    if chunk > 0:
        diagonal = torch.arange(len_q, device=device)[:, None] + (len_k - len_q)
        first = diagonal - diagonal % chunk
        keys = torch.arange(len_k, device=device)
        visible &= (keys >= first) & (keys < first + chunk)
    return visible


def _distance(len_q, len_k, device):
    return torch.arange(len_k, device=device) - torch.arange(len_q, device=device)[:, None] - (len_k - len_q)


def working_dtype(rounding):
    return torch.float64 if rounding is None else torch.float32


def attention(
    q,
    k,
    v,
    *,
    scale=None,
    causal=False,
    window=(-1, -1),
    chunk=0,
    softcap=0.0,
    slopes=None,
    sink=None,
    mask=None,
    bias=None,
    keep=None,
    dropout_p=0.0,
    rounding=None,
):
    """(out, lse) for q (B, Sq, H, D) and k, v (B, Sk, Hk, D); differentiable through both.

    `slopes` is (H,) or (B, H), `sink` is (H,), and `keep` is dropout's (B, H, Sq, Sk) mask. The boolean `mask` and
    the float `bias` broadcast to that shape.
    """
    work = working_dtype(rounding)

    def rounded(x):
        return x if rounding is None else x.to(rounding).to(work)

    heads, len_q, len_k = q.shape[2], q.shape[1], k.shape[1]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q = rounded(q.to(work)).transpose(1, 2)
    k, v = (rounded(x.to(work)).repeat_interleave(heads // x.shape[2], dim=2).transpose(1, 2) for x in (k, v))

    scores = rounded(q @ rounded(k * scale).transpose(2, 3))
    if softcap > 0:
        scores = rounded(softcap * rounded(torch.tanh(scores / softcap)))
    if slopes is not None:
        scores = scores - slopes.to(work).reshape(-1, heads, 1, 1) * _distance(len_q, len_k, q.device).abs()
    visible = visible_keys(len_q, len_k, causal, window, q.device, chunk)
    if mask is not None:
        visible = visible & mask
    if bias is not None:
        scores, visible = rounded(scores) + bias.to(work), visible & (bias != -torch.inf)
    scores = scores.masked_fill(~visible, -torch.inf)

    # The extra column holds the sink. Without one it keeps rows that see no key away from 0 / 0.
    blind = ~visible.any(-1, keepdim=True)
    if sink is None:
        extra = torch.zeros_like(blind, dtype=work).masked_fill(~blind, -torch.inf)
    else:
        extra = sink.to(work).reshape(heads, 1, 1)
    scores = torch.cat([scores, extra.expand(*scores.shape[:3], 1)], dim=-1)
    lse = scores.logsumexp(-1)
    if sink is None:
        lse = lse.masked_fill(blind[..., 0], -torch.inf)

    weights = rounded(scores.softmax(-1)[..., :-1])
    if keep is not None:
        weights, v = weights * keep, rounded(v / (1 - dropout_p))
    return rounded(weights @ v).transpose(1, 2), lse
