"""The recipes below 16 bits in plain PyTorch, for one sequence. Tensors are (head, row, channel), in float64."""

import torch
import torch.nn.functional as F

SCALE_ROWS, BLOCK_KEYS = 64, 96
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def power_of_two_scale(amax, top):
    return (amax / top).clamp(min=2.0**-200).log2().ceil().exp2()


def e4m3(x, amax):
    scale = power_of_two_scale(amax, 448)
    return (x / scale).to(torch.float8_e4m3fn).double() * scale


def int8(x, amax):
    return (x * 127 / amax).round() * amax / 127


def mxfp4(x):
    runs = x.unflatten(-1, (-1, 32))
    scale = power_of_two_scale(amax_along(runs, -1), 7)
    nearest = ((runs / scale).abs()[..., None] - E2M1).abs().argmin(-1)
    return (E2M1[nearest] * runs.sign() * scale).flatten(-2)


def amax_along(x, dim):
    return x.abs().amax(dim, keepdim=True)


def amax_of_blocks(x):
    return torch.cat([amax_along(block, (1, 2)).expand_as(block) for block in x.split(SCALE_ROWS, 1)], 1)


def e4m3_in_blocks(x):
    return e4m3(x, amax_of_blocks(x))


def e4m3_rotated(x):
    """Each block's largest value becomes E4M3's largest, by a scale that is no power of two."""
    scale = amax_of_blocks(x) / 448
    return (x / scale).to(torch.float8_e4m3fn).double() * scale


def rotation_signs(word):
    seed = (word + 1) * 0x9E3779B9 % 2**32
    mixed = (seed ^ seed >> 15) * 0x2C1B3C6D % 2**32
    return [1 - 2 * ((mixed ^ mixed >> 13) >> bit & 1) for bit in range(32)]


def rotate(x, width):
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(width)] for i in range(width)])
    signs = torch.tensor([sign for word in range(width // 32) for sign in rotation_signs(word)])
    return F.pad(x, (0, width - x.shape[-1])) * signs @ hadamard.double() / width**0.5


class Recipe:
    """Serves the first sequence of a dense case with no window, ALiBi, sink or dropout."""

    def __init__(self, inputs):
        self.case, self.dlse = inputs.case, inputs.dlse
        self.group = self.case.heads // self.case.kv_heads
        self.q, self.dout = (x[0].transpose(0, 1).double() for x in (inputs.q, inputs.dout))
        self.k, self.v = (x[0].transpose(0, 1).double().repeat_interleave(self.group, 0) for x in (inputs.k, inputs.v))
        self.key_mean = self.k.mean(1, keepdim=True) * (not self.case.softcap)
        self.scale = self.case.head_dim**-0.5
        self.scores = self.products() * self.scale
        self.cap_derivative = 1.0
        if cap := self.case.softcap:
            squashed = (self.scores / cap).tanh()
            self.scores, self.cap_derivative = cap * squashed, 1 - squashed**2
        if self.case.causal:
            hidden = torch.ones_like(self.scores, dtype=torch.bool).triu(self.case.len_k - self.case.len_q + 1)
            self.scores = self.scores.masked_fill(hidden, -torch.inf)

    def products(self):
        width = next(width for width in (64, 128, 256) if width >= max(self.case.head_dim, self.case.value_dim))
        centred, shift = self.k - self.key_mean, self.q @ self.key_mean.mT
        q, k = rotate(self.q, width), rotate(centred, width)
        if self.case.quantization == "fp8":
            return e4m3_rotated(q) @ e4m3_rotated(k).mT + shift
        if self.case.quantization == "sage":
            return int8(q, amax_along(q, 2)) @ int8(k, amax_of_blocks(k)).mT + shift
        query_mean = self.q.mean(1, keepdim=True)
        return mxfp4(rotate(self.q - query_mean, width)) @ mxfp4(k).mT + query_mean @ centred.mT + shift

    def forward(self):
        """(out, lse). A weight is rounded against the maximum up to the end of its block of keys."""
        lse, maximum, weights = self.scores.logsumexp(2, keepdim=True), torch.tensor(-torch.inf), []
        for block in self.scores.split(BLOCK_KEYS, 2):
            maximum = maximum.maximum(block.amax(2, keepdim=True))
            weights.append(e4m3((block - maximum).exp(), torch.tensor(1.0)) * (maximum - lse).exp())
        return torch.cat(weights, 2) @ e4m3(self.v, amax_along(self.v, 1)), lse[..., 0]

    def backward(self, out, lse):
        """(dq, dk, dv). Final scales stand for the running ones, which differ only in what they round as subnormal."""
        dout, p = e4m3_in_blocks(self.dout), (self.scores - lse[..., None]).exp()
        delta = (dout * out).sum(2) - (0 if self.dlse is None else self.dlse[0])
        ds = p * (dout @ e4m3_in_blocks(self.v).mT - delta[..., None]) * self.cap_derivative
        dq = e4m3(ds, amax_along(ds, 2)) @ e4m3_in_blocks(self.k - self.key_mean * (self.dlse is None)) * self.scale
        dk = e4m3(ds, amax_along(ds, 1)).mT @ e4m3_in_blocks(self.q) * self.scale
        dv = e4m3(p, amax_along(p, 1)).mT @ dout
        return dq, *(x.unflatten(0, (-1, self.group)).sum(1) for x in (dk, dv))
