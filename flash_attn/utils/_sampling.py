"""Choosing tokens from logits, whose last dimension is the vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor


def check_sampling(top_k: int, top_p: float, temperature: float) -> None:
    if top_k != 1 and not top_p <= 1:
        raise RuntimeError(f"top_p is {top_p}; it must be at most 1")
    if top_k != 1 and not temperature > 0:
        raise RuntimeError(f"temperature is {temperature}; it must be positive. For greedy decoding, pass top_k=1")


def modify_logits_for_top_k_filtering(logits: Tensor, top_k: int) -> None:
    """Overwrites with -inf the logits below the top_k-th largest."""
    if not 1 <= top_k <= logits.shape[-1]:
        raise RuntimeError(f"top_k is {top_k}; it must be from 1 to {logits.shape[-1]}, the size of the vocabulary")
    logits.masked_fill_(logits < logits.topk(top_k).values[..., -1:], -torch.inf)


def modify_logits_for_top_p_filtering(logits: Tensor, top_p: float) -> None:
    """Overwrites with -inf all but the fewest logits whose probabilities add up to top_p, if 0 < top_p < 1."""
    if 0 < top_p < 1:
        probabilities, order = logits.softmax(-1, dtype=torch.float32).sort(descending=True)
        surplus = probabilities.cumsum(-1) - probabilities >= top_p
        logits.masked_fill_(torch.empty_like(surplus).scatter_(-1, order, surplus), -torch.inf)


def _candidates(logits: Tensor, top_k: int, top_p: float, temperature: float) -> tuple[Tensor, Tensor]:
    """The probabilities and the ids of the tokens that may be drawn."""
    if top_k == 1:
        tokens = logits.argmax(-1, keepdim=True)
        return torch.ones_like(tokens, dtype=torch.float32), tokens
    if top_k > 0:
        logits, tokens = logits.topk(min(top_k, logits.shape[-1]))
    else:
        tokens = torch.arange(logits.shape[-1], device=logits.device).expand_as(logits)
    logits = logits.float() / temperature
    modify_logits_for_top_p_filtering(logits, top_p)
    return logits.softmax(-1), tokens


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    """One token for each row of (batch, vocabulary). top_k applies before top_p; 0 turns either off."""
    check_sampling(top_k, top_p, temperature)
    if top_k == 1:
        return logits.argmax(-1)
    probabilities, tokens = _candidates(logits, top_k, top_p, temperature)
    return tokens.gather(-1, probabilities.multinomial(1)).squeeze(-1)


def sample_speculative(
    logits: Tensor,
    logits_draft: Tensor,
    tokens_draft: Tensor,
    top_k: int = 1,
    top_p: float = 0.0,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Keeps a prefix of the drafted tokens and adds one, so that all follow the main model's distribution.

    Args:
        logits: (batch, n + 1, vocabulary), the main model's.
        logits_draft: (batch, n, vocabulary), from which `sample` drew tokens_draft, (batch, n).

    Returns:
        The tokens, (batch, n + 1), and how many of each row count, from 1 to n + 1.
    """
    check_sampling(top_k, top_p, temperature)
    batch, drafted, vocabulary = logits.shape[0], logits.shape[1] - 1, logits.shape[2]
    if logits_draft.shape != (batch, drafted, vocabulary) or tokens_draft.shape != (batch, drafted):
        raise RuntimeError(
            f"logits_draft and tokens_draft have shapes {tuple(logits_draft.shape)} and {tuple(tokens_draft.shape)}; "
            f"they must be {(batch, drafted, vocabulary)} and {(batch, drafted)}"
        )

    def distribution(scores: Tensor) -> Tensor:
        probabilities, tokens = _candidates(scores, top_k, top_p, temperature)
        return probabilities.new_zeros(scores.shape).scatter_(-1, tokens, probabilities)

    # A token survives with probability p / q, and the first that fails is redrawn from the positive part of p - q.
    # Past the draft q is zero, so a row in which all survive draws from p.
    p, q = distribution(logits), F.pad(distribution(logits_draft), (0, 0, 0, 1))
    p_drafted, q_drafted = (each.gather(-1, tokens_draft.long()[..., None])[..., 0] for each in (p, q))
    kept = (torch.rand_like(q_drafted) * q_drafted < p_drafted).cumprod(-1).sum(-1)
    rows = torch.arange(batch, device=logits.device)
    redrawn = (p[rows, kept] - q[rows, kept]).clamp_(min=0).multinomial(1)
    return F.pad(tokens_draft, (0, 1)).scatter_(-1, kept[:, None], redrawn.to(tokens_draft.dtype)), kept + 1
