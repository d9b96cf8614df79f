"""Dropout's draws in torch's integer operations: bit for bit those of csrc/core/dropout.h."""

import torch
from torch import Tensor

_WORD = (1 << 32) - 1
_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_SEED_MIXER = 0x9E3779B97F4A7C15


def _philox(counter: list[Tensor], seed: int) -> list[Tensor]:
    """Philox4x32 on words held in int64. A product may wrap around, which leaves its 64 bits right."""
    key_a, key_b = seed & _WORD, seed >> 32 & _WORD
    for _ in range(_ROUNDS):
        a, b = counter[0] * _MULTIPLIERS[0], counter[2] * _MULTIPLIERS[1]
        counter = [(b >> 32 & _WORD) ^ counter[1] ^ key_a, b & _WORD, (a >> 32 & _WORD) ^ counter[3] ^ key_b, a & _WORD]
        key_a, key_b = key_a + _KEY_STEPS[0] & _WORD, key_b + _KEY_STEPS[1] & _WORD
    return counter


def _patches(positions: range, device: torch.device) -> Tensor:
    """The four patches of each aligned run of 16 that `positions` touches."""
    return torch.arange(positions.start // 16 * 4, (positions.stop + 15) // 16 * 4, device=device)


def keep_mask(rng_state: Tensor, dropout_p: float, sequence: int, heads: int, queries: range, keys: int) -> Tensor:
    """Which of one sequence's scores survive: bool (heads, queries, keys)."""
    device = rng_state.device
    low, high = rng_state.tolist()
    counter = torch.broadcast_tensors(
        _patches(range(keys), device),
        _patches(queries, device)[:, None],
        torch.arange(heads, device=device)[:, None, None],
        torch.tensor(sequence, device=device),
    )
    words = torch.stack(_philox(list(counter), low + high * _SEED_MIXER), dim=2)
    drop_below = min(int(dropout_p * 2**32), _WORD)
    kept = torch.stack([(words << shift | words >> 32 - shift) & _WORD >= drop_below for shift in (0, 8, 16, 24)], -1)
    # Along either axis, (run, patch, slot's high bit, slot's low bit) is position 16 run + 8 high + 2 patch + low.
    query_runs, key_runs = kept.shape[1] // 4, kept.shape[3] // 4
    kept = kept.view(heads, query_runs, 4, 2, 2, key_runs, 4, 2, 2).permute(0, 1, 3, 2, 4, 5, 7, 6, 8)
    first = queries.start % 16
    return kept.reshape(heads, 16 * query_runs, 16 * key_runs)[:, first : first + len(queries), :keys]
