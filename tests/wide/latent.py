"""A server's step with a latent cache, with lists of keys, or with both."""

from dataclasses import dataclass

import torch

from flash_attn import v3
from tests.serving.step import Server, Step
from tests.support import oracle
from tests.support.memory import poisoned_allocations


@dataclass(frozen=True)
class LatentStep(Step):
    heads: int = 16
    heads_k: int = 1
    head_dim: int = 576
    head_dim_v: int = 512
    latent: bool = True  # V is K's first channels.
    qv: str = ""  # Goes through FlashAttention-3's qv, with "views" of one cache or with two caches "apart".
    top: int = 0  # The length of each query's list of keys.

    def query(self, backward):
        query = super().query(backward) | {"seqused_k": True, "gather_kv_indices": self.top > 0}
        if self.latent and self.head_dim > 256:
            query |= {"head_dim": self.head_dim - self.head_dim_v, "qv": True}
        return query


class LatentServer(Server):
    def __init__(self, backend, step, seed=0):
        super().__init__(backend, step, seed)
        if step.latent:
            self.values, self.pools[1] = (pool[..., : step.head_dim_v] for pool in (self.keys, self.pools[0]))
            self.arguments["v_cache"] = self.pools[1][1:-1]
            if step.new:
                self._host["v"] = self._host["k"][..., : step.head_dim_v]
                del self.arguments["v"]
        if step.top:
            # A fifth of the entries lie outside the sequence, on either side.
            lengths = torch.tensor(step.cached).repeat_interleave(torch.tensor(step.lengths_q))[:, None] + step.new
            drawn = torch.rand(len(lengths), step.top, generator=self._generator) * 1.25 - 0.125
            self.lists = (drawn * lengths).floor().int()
            shape = *self._host["q"].shape[:-2], step.top
            self.arguments["gather_kv_indices"] = self._moved(self.lists.view(shape))

    def unified_arguments(self):
        return super().unified_arguments() | {"gather_kv_indices": self.arguments.get("gather_kv_indices")}

    def with_qv(self):
        step, given, size = self.step, self.arguments, self.step.head_dim_v
        laid_out = torch.Tensor.clone if step.qv == "apart" else lambda x: x
        shared = ("cache_seqlens", "softmax_scale", "causal", "window_size", "softcap", "k_descale", "v_descale")
        q, cache = given["q"], given["k_cache"]
        with poisoned_allocations():
            return v3.flash_attn_with_kvcache(
                laid_out(q[..., size:]), laid_out(cache[..., size:]), laid_out(cache[..., :size]),
                qv=laid_out(q[..., :size]), page_table=given["block_table"], return_softmax_lse=True,
                cu_seqlens_q=self.boundaries(step.len_q) if step.ragged else None, max_seqlen_q=max(step.lengths_q),
                **{name: given[name] for name in shared},
            )[:2]  # fmt: skip

    def model_append(self, sequences=None):
        """A latent cache stores its values as it does its keys."""
        descale = self._host["v_descale"]
        if self.step.latent:
            self._host["v_descale"] = self._host["k_descale"]
        super().model_append(sequences)
        self._host["v_descale"] = descale

    def _reference(self, sequence, q, rounding):
        step = self.step
        if not step.top or len(q) == 0:
            return super()._reference(sequence, q, rounding)
        place = self.place(sequence, self._first_key(sequence), step.cached[sequence] + step.new)
        k, v = (x[place].double() * self._descale(n, sequence) for n, x in (("k", self.keys), ("v", self.values)))
        visible = oracle.visible_keys(len(q), len(k), step.causal, step.window, chunk=step.chunk)
        options = {"scale": step.scale, "softcap": step.softcap, "sink": self._host["learnable_sink"]}
        results = []
        for query, listed in enumerate(self.lists.split(step.lengths_q)[sequence].tolist()):
            keys = [key for key in listed if 0 <= key < len(k) and visible[query, key]]
            operands = q[None, query : query + 1], k[None, keys], v[None, keys]
            results.append(oracle.attention(*operands, **options, rounding=rounding))
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]


def check(backend, step):
    __tracebackhide__ = True
    server = LatentServer(backend, step)
    results = server.with_qv() if step.qv else (server.unified(),) if step.ragged else server.with_kvcache()
    server.model_append()
    server.verify(*results)
