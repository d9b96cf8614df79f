"""Inputs on which no scheme rounds anything, so that quantized kernels can be judged as sharply as 16-bit ones.

- A row of q or k, less its mean, has two entries of equal size. Rotated, it has one magnitude and zeros.
- Scores are multiples of ln 2, so weights are powers of two. A soft cap is saturated, and dropout is one half.
- v and dout hold small integers. The backward pass is handed an LSE that is a multiple of ln 2 and an integer
  output, which makes each entry of dS a power of two times an integer of at most 16.
- Blocks of 64 rows differ in size, as do the channels of v, so a scale taken from the wrong place shows.
"""

import copy
import math

import torch

from tests.support import oracle
from tests.support.checks import GRADIENTS, delta_fault, idle_fault, run_backward, run_forward
from tests.support.compare import locate, lse_fault, report
from tests.support.inputs import Inputs

LN2 = math.log(2)
BLOCK = 64
ACTIVE_CHANNELS = 6
UNSEEN = 48.0  # Fills the keys that no query sees, which would spoil a mean or a scale.

# The entries of q and of k. A rotation of width 128 divides by sqrt 2. MXFP4's scales are powers of two, so both are
# then rounded, but their product survives: in E2M1, 1 x 1.5 becomes 2 x 0.75 x 1.
E4M3_UNITS = (1.75, 1.25)
E2M1_UNITS = (1.0, 1.5)


class Lattice(Inputs):
    """The inputs of `case`, whose scale, soft cap and dropout are moved to values that keep the arithmetic exact."""

    def __init__(self, case, device="cpu", backward=False):
        self._units = E2M1_UNITS if case.quantization == "sage_mxfp4" else E4M3_UNITS
        sign = 1 if case.scale is None else (case.scale > 0) - (case.scale < 0)
        scale = sign * LN2 / math.prod(self._units) * (32 if case.softcap else 1)
        super().__init__(case.but(scale=scale, softcap=case.softcap and 2 * LN2, dropout=case.dropout and 0.5), device)
        self._backward, self._random = backward, torch.Generator().manual_seed(case.seed)
        self.descales = self.descales.clamp(min=1)
        if case.alibi:
            self.slopes.copy_(LN2 * self._integers(1, *self.slopes.shape).abs())
            self.slopes.view(-1)[0] = LN2
        for _, queries, keys in self.groups():
            dlse = self.dlse.mT if case.dlse else self.dout.new_empty(self.dout.shape[:-1])
            tensors = self.q[queries], self.k[keys], self.v[keys], self.dout[queries], dlse[queries]
            for sequence in zip(*tensors, strict=True):
                self._fill(*sequence)

    def _integers(self, largest, *shape):
        return torch.randint(-largest, largest + 1, shape, generator=self._random).float()

    def _sparse(self, count, *shape):
        """Rows with `count` entries of 1 or -1."""
        ranks = torch.rand(shape, generator=self._random).argsort(-1)
        return (ranks < count) * (torch.randint(2, shape, generator=self._random) * 2.0 - 1)

    def _block_sizes(self, rows, heads):
        """(rows, heads, 1) of 1 or 2, in a pattern without a period."""
        blocks = torch.arange(rows)[:, None] // BLOCK + torch.randint(16, (heads,), generator=self._random)
        return 1 + (sum(blocks >> bit for bit in range(12)) & 1)[..., None]

    def _balanced(self, first, last, heads, channels):
        """The rows from `first` to before `last`, which sum to zero in each block."""
        rows = torch.zeros(last, heads, channels)
        for start in range(first // BLOCK * BLOCK, last, BLOCK):
            block = rows[max(start, first) : start + BLOCK]
            half = self._sparse(2, len(block) // 2, heads, channels)
            block[torch.randperm(len(block), generator=self._random)[: 2 * len(half)]] = torch.cat([half, -half])
        return (rows * self._block_sizes(last, heads))[first:]

    def _fill(self, q, k, v, dout, dlse):
        case = self.case
        seen = (
            oracle.visible_keys(len(q), len(k), case.causal, case.window, chunk=case.chunk)
            .any(0)
            .nonzero()[:, 0]
            .tolist()
        )
        first, last = (seen[0], seen[-1] + 1) if seen else (0, 0)
        k.fill_(UNSEEN), v.fill_(UNSEEN)
        self._fill_scores(q, k[first:last], first)
        if self._backward:
            values = self._integers(1, last, *v.shape[1:]) * self._block_sizes(last, case.kv_heads)
        else:
            values = self._integers(8, last, *v.shape[1:]) * 2 ** self._integers(1, *v.shape[1:])
        v[first:last] = values[first:]
        sizes = self._block_sizes(len(q), case.heads)
        dout.copy_(self._sparse(3, *dout.shape) * sizes)
        dlse.copy_(self._integers(1, *dlse.shape) * sizes[..., 0])

    def _fill_scores(self, q, k, first_key):
        case, active = self.case, min(ACTIVE_CHANNELS, self.case.head_dim)
        channels = torch.rand(case.kv_heads, case.head_dim, generator=self._random).argsort(-1)[:, :active]
        # dQ from centered keys relies on a true LSE and output, which the backward pass does not get here.
        key_mean = not case.softcap and (not self._backward or case.sink or case.dlse)
        means = case.quantization == "sage_mxfp4", key_mean
        for x, first, unit, mean in zip((q, k), (0, first_key), self._units, means, strict=True):
            heads = x.shape[1]
            rows = self._balanced(first, first + len(x), heads, active) + self._integers(2 * mean, heads, active)
            places = channels.repeat_interleave(heads // case.kv_heads, 0).expand_as(rows)
            x.copy_(torch.zeros(x.shape).scatter(-1, places, unit * rows))

    def spoil_unseen_keys(self, garbage=torch.nan):
        unseen = (self.v == UNSEEN).all(-1)
        self.k[unseen] = self.v[unseen] = garbage

    def backward_problem(self):
        """(out, lse) to hand to the backward pass, and the results that follow from them."""
        true = self.evaluate(None, backward=False)
        lse = (true.lse / LN2).ceil() * LN2
        out = self._integers(1, *true.out.shape).to(self.device) * true.out.any(-1, keepdim=True)
        # A higher LSE shrinks a row's weights, and another output moves its delta: true cotangents can do both.
        shrink = (true.lse - lse).exp().nan_to_num(1.0)
        equivalent = copy.copy(self)
        equivalent.dout = self.dout * shrink.mT[..., None]
        equivalent.dlse = shrink * ((self.dout * (true.out - out)).sum(-1).mT + (self.dlse if self.case.dlse else 0))
        return out, lse, equivalent.evaluate(None, backward=True)


def exactness_fault(name, actual, exact):
    """None if `actual` is right but for its own rounding, weights below E4M3's range and a 13-bit accumulator."""
    if exact.numel() == 0:
        return None
    size = exact.abs()
    allowed = torch.finfo(actual.dtype).eps * size + 2**-9 * size.amax(-1, keepdim=True) + 2**-13 * size.max() + 1e-6
    actual = actual.to(exact.device, torch.float64)
    wrong = ~((actual - exact).abs() <= allowed)
    if not wrong.any():
        return None
    fit = (actual * exact).nansum() / exact.square().sum()
    return f"{name}: best fit is {fit:.4g} x expected; {locate(wrong, actual, exact)}"


def forward_faults(inputs, exact, out, lse=None):
    yield exactness_fault("out", out, exact.out) or idle_fault(inputs, "out", out, exact)
    if lse is not None:
        yield lse_fault(lse, exact.lse, inputs.case.softcap)


def check_exact(backend, direction, case, prepare=None, **overrides):
    """Checks one pass on the lattice, or skips. `prepare(inputs)` may change the values in ways that stay exact."""
    __tracebackhide__ = True
    backward = direction == "backward"
    kernels = backend.require_case(case, backward)
    inputs = Lattice(case, backend.device, backward)
    if prepare:
        prepare(inputs)
    if backward:
        out, lse, exact = inputs.backward_problem()
        *gradients, delta = run_backward(backend, inputs, out, lse, **overrides)
        faults = [delta_fault(inputs, delta, out)] + [
            exactness_fault(name, actual, getattr(exact, name)) or idle_fault(inputs, name, actual, exact)
            for name, actual in zip(GRADIENTS, gradients, strict=True)
        ]
    else:
        exact = inputs.evaluate(None, backward=False)
        if case.page_size:
            inputs.spoil_unseen_keys()
        faults = forward_faults(inputs, exact, *run_forward(backend, inputs, **overrides))
    report(*faults, context=f"{case!r} on {', '.join(kernels)}")
