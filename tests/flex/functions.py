"""Score functions that between them use every operation that can be compiled."""

import torch
import torch.nn.functional as F

_SMOOTH = "abs sigmoid sin cos tan tanh erf erfc exp exp2 expm1 square sinh cosh asin acos atan asinh atanh neg"
_OF_POSITIVES = "log log2 log10 log1p sqrt rsqrt reciprocal acosh"
_ACTIVATIONS = "relu gelu silu softplus elu leaky_relu mish hardtanh logsigmoid hardswish softsign"

# Of a score between -1 and 1, and the query's and key's positions.
OPERATIONS = {
    **{name: lambda s, q, k, name=name: getattr(torch, name)(s) for name in _SMOOTH.split()},
    **{name: lambda s, q, k, name=name: getattr(torch, name)(s + 2) for name in _OF_POSITIVES.split()},
    **{name: lambda s, q, k, name=name: getattr(F, name)(3 * s) for name in _ACTIVATIONS.split()},
    "arithmetic": lambda s, q, k: (1 - s) * s / (s + 3) + torch.sub(s, s * s, alpha=2),
    "powers": lambda s, q, k: s**2 + s**3 + 2**s + (s + 2) ** s + (q % 3) ** (k % 3),
    "long waves": lambda s, q, k: s + torch.sin(q - 0.7 * k) + torch.cos(q * 1.0),
    "bounds": lambda s, q, k: s.clamp(-0.5, 0.25) + torch.maximum(s, -s / 2) + torch.minimum(q, k).clamp(max=2),
    "angles": lambda s, q, k: torch.atan2(s + 2, (q - k) / 8) + torch.logaddexp(s, 2 * s),
    "division": lambda s, q, k: s + (q - k) // 7 % 3 + torch.fmod(q - k, 3) + (q - k) % -2 + (k / 3).floor() % 2,
    "roundings": lambda s, q, k: (
        s + sum(f((q - k) / 4) % 2 for f in (torch.ceil, torch.round, torch.trunc, torch.sign))
    ),
    "bits": lambda s, q, k: s + (((q >> 1) ^ (k << 1) | ~q) & 3) + (q.long() * (1 << 33) + k) % 3,
    "logic": lambda s, q, k: torch.where((q > k) & ~(k == 2) | torch.logical_xor(q <= 3, k != 5), s, 0.5),
    "fill": lambda s, q, k: s.masked_fill(q >= 2 * k + 1, -2.0) + (q < k) + (k > 3).to(s.dtype) * s.detach(),
    "buckets": lambda s, q, k: s + (torch.log2((q - k).abs() + 1.0) * 2).long() % 3,
}
