"""The tensors of a case, and what the oracle makes of them."""

import itertools
from dataclasses import dataclass

import torch

from tests.support import masks, oracle
from tests.support.philox import keep_mask

RNG_STATE = (0x0123456789ABCDEF, -0x0FEDCBA987654321)
LARGEST_ON_HOST = 1 << 20  # Smaller cases are drawn and judged on the CPU, so that they replay without a GPU.


@dataclass
class Results:
    out: torch.Tensor
    lse: torch.Tensor
    dq: torch.Tensor | None = None
    dk: torch.Tensor | None = None
    dv: torch.Tensor | None = None
    dsink: torch.Tensor | None = None
    dmask: torch.Tensor | None = None
    dslopes: torch.Tensor | None = None


def _boundaries(lengths, first):
    return list(itertools.accumulate(lengths, initial=first))


class Inputs:
    """Seeded tensors in the API's shapes. A test may overwrite their values before it runs a check."""

    def __init__(self, case, device="cpu"):
        self.case = case
        elements = sum(case.lengths_q + case.lengths_k) * case.heads * case.head_dim
        self.device = torch.device(device if max(case.scores, elements) > LARGEST_ON_HOST else "cpu")
        self._generator = torch.Generator(self.device).manual_seed(case.seed)
        if case.ragged:
            self.bounds_q = _boundaries(case.len_q, case.margins[0])
            self.bounds_k = _boundaries(case.len_k, case.margins[0])
            rows_q, rows_k = (self.bounds_q[-1] + case.margins[1],), (self.bounds_k[-1] + case.margins[1],)
        else:
            rows_q, rows_k = (case.batch, case.len_q), (case.batch, case.len_k)

        self.q = (self._normal(*rows_q, case.heads, case.head_dim) * case.gain).to(case.torch_dtype)
        self.k = (self._normal(*rows_k, case.kv_heads, case.head_dim) * case.gain).to(case.torch_dtype)
        self.v = self._normal(*rows_k, case.kv_heads, case.value_dim).to(case.torch_dtype)
        self.dout = self._normal(*rows_q, case.heads, case.value_dim).to(case.torch_dtype)
        self.dlse = 4 * self._normal(*rows_q[:-1], case.heads, rows_q[-1]) if case.dlse else None
        self.sink = 2 + 2 * self._normal(case.heads) if case.sink else None
        slope_shapes = {"head": (case.heads,), "batch": (case.sequences, case.heads)}
        self.slopes = 0.1 * self._normal(*slope_shapes[case.alibi]).abs() if case.alibi else None
        # Powers of two, so that the oracle's scaled inputs stay exact in 16 bits.
        self.descales = 2 ** self._normal(3, case.sequences, case.kv_heads).round().clamp(-1, 1) * 1.0
        self.keep = None  # (sequences, heads, queries, keys); by default, the mask of RNG_STATE.
        self.visible = masks.draw_visible(case, self._normal) if case.mask else None
        self.bias = masks.draw_bias(case, self._normal) if case.bias else None
        self.qq_bias = masks.draw_qq_bias(case, self._normal) if case.qq_bias else None

        self.live_k = torch.zeros(rows_k, dtype=torch.bool, device=self.device)
        for _, _, keys in self.groups():
            self.live_k[keys] = True
        self.k[~self.live_k] = self.v[~self.live_k] = torch.nan
        self.unused_q = torch.zeros(rows_q, dtype=torch.bool, device=self.device)
        for number, used in enumerate(case.used_q or ()):
            slot = slice(*self.bounds_q[number : number + 2]) if case.ragged else number
            self.unused_q[slot][used:] = True
        self.q[self.unused_q] = self.dout[self.unused_q] = torch.nan

    @property
    def live_dout(self):
        return self.dout.masked_fill(self.unused_q[..., None, None], 0)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator, device=self.device)

    def groups(self):
        """(sequences, index of their queries, index of their live keys), where each index yields a dense batch."""
        case = self.case
        if not case.ragged and case.used_q is None and case.used_k is None:
            yield slice(0, case.batch), (slice(None), slice(None)), (slice(None), slice(None))
            return
        lengths = zip(case.used_q or case.lengths_q, case.used_k or case.lengths_k, strict=True)
        for number, (len_q, len_k) in enumerate(lengths):
            this = slice(number, number + 1)
            if case.ragged:
                first_q, first_k = self.bounds_q[number], self.bounds_k[number]
                yield this, (None, slice(first_q, first_q + len_q)), (None, slice(first_k, first_k + len_k))
            else:
                yield this, (this, slice(len_q)), (this, slice(len_k))

    def _keep(self, sequences, len_q, len_k):
        if not self.case.dropout or sequences.start == sequences.stop:
            return None
        if self.keep is not None:
            return self.keep[sequences, :, :len_q, :len_k].to(self.device)
        case, numbers = self.case, range(sequences.start, sequences.stop)
        return torch.stack(
            [keep_mask(RNG_STATE, case.dropout, n, case.heads, len_q, len_k, self.device) for n in numbers]
        )

    def _attend(self, q, k, v, sequences, rounding, sink=None, mask=None, slopes=None):
        case = self.case
        if case.descales:
            factors = self.descales[:, sequences, None, :, None]
            q, k, v = q * factors[0].repeat_interleave(case.heads // case.kv_heads, 2), k * factors[1], v * factors[2]
        if case.qq_bias:
            mask = masks.on_the_diagonal(self.qq_bias, q.shape[1], k.shape[1])
        return oracle.attention(
            q,
            k,
            v,
            scale=case.scale,
            causal=case.causal,
            window=case.window,
            chunk=case.chunk,
            softcap=case.softcap,
            slopes=slopes[sequences] if case.alibi == "batch" else slopes,
            mask=masks.part_of(self.visible, sequences, q.shape[1], k.shape[1]),
            bias=masks.part_of(mask, sequences, q.shape[1], k.shape[1]),
            sink=sink,
            keep=self._keep(sequences, q.shape[1], k.shape[1]),
            dropout_p=case.dropout,
            rounding=rounding,
        )

    def evaluate(self, rounding, backward, dlse_error=0.0):
        work = oracle.working_dtype(rounding)
        given = {"q": self.q, "k": self.k, "v": self.v, "sink": self.sink, "mask": self.bias, "slopes": self.slopes}
        named = {name: x.detach().to(work).requires_grad_(backward) for name, x in given.items() if x is not None}
        q, k, v, *_ = leaves = list(named.values())
        others, sink = dict(list(named.items())[3:]), named.get("sink")
        out = torch.zeros_like(self.dout, dtype=work)
        lse = torch.full(out.shape[:-1], -torch.inf, dtype=work, device=self.device)  # Token-major until the end.
        if sink is not None:
            lse = sink.expand_as(lse).clone()
        for sequences, queries, keys in self.groups():
            part, part_lse = self._attend(q[queries], k[keys], v[keys], sequences, rounding, **others)
            out[queries], lse[queries] = part, part_lse.transpose(1, 2)
        lse = lse.transpose(-1, -2)
        gradients = ()
        if backward and not out.requires_grad:
            gradients = map(torch.zeros_like, leaves)
        elif backward:
            dlse = torch.zeros_like(lse) + dlse_error + (0.0 if self.dlse is None else self.dlse)
            gradients = torch.autograd.grad((out, lse), leaves, (self.live_dout.to(work), dlse.to(work)))
        return Results(out.detach(), lse.detach(), **{f"d{name}": x for name, x in zip(named, gradients, strict=False)})

    def expected(self, backward):
        """(exact, plain): the results in float64, and as plain PyTorch makes them in the case's dtype."""
        dtype = self.case.torch_dtype
        exact = self.evaluate(None, backward)
        # A backward pass that is handed the rounded output cannot undo that rounding, so the yardstick bears it too.
        dlse_error = (self.live_dout * (exact.out - exact.out.to(dtype))).sum(-1).mT if backward else 0.0
        plain = self.evaluate(dtype, backward, dlse_error)
        if backward and self.case.learned and self.case.alibi:
            # In a slope's one sum, the yardstick's own errors may cancel that one by luck.
            unavoidable = self.evaluate(None, True, dlse_error).dslopes
            worse = (unavoidable - exact.dslopes).abs() > (plain.dslopes - exact.dslopes).abs()
            plain.dslopes = unavoidable.where(worse, plain.dslopes)
        return exact, plain

    def op_options(self, device):
        """The keyword arguments that the ops of both passes share."""
        case = self.case

        def integers(values, dtype=torch.int32):
            return torch.tensor(values, dtype=dtype, device=device)

        options = {
            "softmax_scale": case.scale,
            "causal": case.causal,
            "window_left": case.window[0],
            "window_right": case.window[1],
            "softcap": case.softcap,
            "deterministic": case.deterministic,
        }
        if case.quantization:
            options["quantization"] = case.quantization
        if case.alibi:
            options["alibi_slopes"] = self.slopes.to(device)
        if case.sink:
            options["sink"] = self.sink.to(device)
        if case.dropout:
            options |= {"dropout_p": case.dropout, "rng_state": integers(RNG_STATE, torch.int64)}
        if case.ragged:
            options |= {"cu_seqlens_q": integers(self.bounds_q), "cu_seqlens_k": integers(self.bounds_k)}
            for name, lengths in (("max_seqlen_q", case.len_q), ("max_seqlen_k", case.len_k)):
                options[name] = max(lengths, default=0) if case.max_seqlen is None else case.max_seqlen
        if case.chunk:
            options["attention_chunk"] = case.chunk
        if case.qq_bias:
            options["qq_bias"] = self.qq_bias.to(device)
        if case.mask == "blocks":
            options["block_mask"], options["partial_blocks"] = masks.as_blocks(case, self.visible.to(device))
        if case.bias or case.mask not in ("", "blocks"):
            options["attn_mask"] = masks.laid_out(case, (self.bias if case.bias else self.visible).to(device))
        if case.used_q is not None:
            options["seqused_q"] = integers(case.used_q)
        if case.used_k is not None:
            options["seqused_k"] = integers(case.used_k)
        if case.descales:
            options |= dict(zip(("q_descale", "k_descale", "v_descale"), self.descales.to(device), strict=True))
        return options

    def stored(self):
        """(q, k, v, block_table or None) as a call takes them: in FP8 or in pages, if the case says so."""
        *keys, table = self.paged() if self.case.page_size else (self.k, self.v, None)
        return *(x.to(dtype) for x, dtype in zip((self.q, *keys), self.case.stored_dtypes, strict=True)), table

    def paged(self):
        """(k, v, block_table): a ragged case's keys in shuffled pages, with NaN in every unused slot."""
        case, size = self.case, self.case.page_size
        width = max(-(-max(case.len_k) // size), 1)
        pages = case.sequences * width + 1
        table = torch.randperm(pages, generator=self._generator, device=self.device)[1:].view(case.sequences, width)
        pools = [x.new_full((pages, size, *x.shape[1:]), torch.nan) for x in (self.k, self.v)]
        for number, length in enumerate(case.len_k):
            key = torch.arange(length, device=self.device)
            for pool, tokens in zip(pools, (self.k, self.v), strict=True):
                pool[table[number, key // size], key % size] = tokens[self.bounds_k[number] + key]
        return *pools, table.int()
