"""The self-test's calls. Each runs on the device and is compared with float64 attention on the CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flash_attn import explain, flash_attn_with_kvcache
from flash_attn._api.explain import SCHEMES, Explanation, native_fp8
from flash_attn._reference.attention import Attention, rotated

Comparisons = dict[str, tuple[Tensor, Tensor]]  # By name: what the kernels gave, and the exact value.
BATCH, HEADS, HEADS_K = 2, 4, 2


@dataclass(frozen=True)
class Scenario:
    """Lengths are no multiple of a tile, and long enough for several."""

    name: str
    seqlen_q: int = 275
    seqlen_k: int = 333
    causal: bool = True
    window_left: int = -1
    score_features: bool = False  # Soft cap, ALiBi and a sink.
    dropout_p: float = 0.0
    deterministic: bool = False
    varlen: bool = False
    cache: bool = False
    page_size: int = 0
    kv_dtype: torch.dtype | None = None
    precision: str = ""  # "fp8_inputs", or a value of `quantization`.

    @property
    def quantization(self) -> str | None:
        return self.precision if self.precision in SCHEMES else None

    @property
    def has_backward(self) -> bool:
        return not self.cache and self.precision in ("", "fp8")


SCENARIOS = [
    Scenario("dense", causal=False),
    Scenario("causal"),
    Scenario("varlen, window", varlen=True, window_left=100),
    Scenario("soft cap, ALiBi, sink", score_features=True),
    Scenario("dropout", dropout_p=0.25),
    Scenario("deterministic", deterministic=True),
    Scenario("decode, rotary", 1, 1200, cache=True),
    Scenario("decode, pages", 3, 1200, cache=True, page_size=12, score_features=True),
    Scenario("decode, E4M3", 1, 1200, cache=True, kv_dtype=torch.float8_e4m3fn),
    Scenario("decode, E4M3 FNUZ", 1, 1200, cache=True, kv_dtype=torch.float8_e4m3fnuz),
    Scenario("prefill, pages", 150, 336, cache=True, page_size=16),
    Scenario("FP8 inputs", varlen=True, precision="fp8_inputs"),
    Scenario("FP8 training", precision="fp8"),
    Scenario("FP8 training, features", score_features=True, dropout_p=0.25, varlen=True, precision="fp8"),
    Scenario("Sage", precision="sage"),
    Scenario("Sage, features", score_features=True, window_left=100, varlen=True, precision="sage"),
    Scenario("Sage, MXFP4", precision="sage_mxfp4"),
]


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    arch: str
    dtype: torch.dtype
    head_dim: int
    head_dim_v: int

    @property
    def stored_dtype(self) -> torch.dtype:
        return native_fp8(self.arch) if self.scenario.precision == "fp8_inputs" else self.dtype

    def plans(self) -> list[Explanation]:
        scenario = self.scenario
        query: dict[str, Any] = {
            name: getattr(scenario, name)
            for name in ("seqlen_q", "seqlen_k", "causal", "dropout_p", "deterministic", "varlen", "kv_dtype")
        }
        query.update(batch=BATCH, heads=HEADS, heads_k=HEADS_K, head_dim=self.head_dim, head_dim_v=self.head_dim_v)
        query.update(dtype=self.stored_dtype, quantization=scenario.quantization)
        query.update(alibi=scenario.score_features, softcap=float(scenario.score_features))
        query.update(window_size=(scenario.window_left, -1), page_size=scenario.page_size)
        return [
            explain(self.arch, backward=backward, **query) for backward in (False, True)[: 1 + scenario.has_backward]
        ]

    def run(self, device: torch.device) -> Comparisons:
        torch.manual_seed(0)
        return self._serve(device) if self.scenario.cache else self._train(device)

    def _operands(self, seqlen_k: int) -> list[Tensor]:
        shapes = [
            (self.scenario.seqlen_q, HEADS, self.head_dim),
            (seqlen_k, HEADS_K, self.head_dim),
            (seqlen_k, HEADS_K, self.head_dim_v),
        ]
        return [torch.randn(BATCH, *shape).to(self.stored_dtype) for shape in shapes]

    def _score_options(self) -> dict[str, Any]:
        if not self.scenario.score_features:
            return {}
        return {"softcap": 5.0, "alibi_slopes": torch.rand(HEADS) / 16, "sink": torch.randn(HEADS)}

    def _train(self, device: torch.device) -> Comparisons:
        scenario = self.scenario
        operands = self._operands(scenario.seqlen_k)
        options = self._score_options() | {"causal": scenario.causal, "window_left": scenario.window_left}
        if scenario.dropout_p:
            options.update(dropout_p=scenario.dropout_p, rng_state=torch.tensor([1234, 56]))
        if scenario.varlen:
            q, k, _ = operands = [x.flatten(0, 1) for x in operands]
            options["cu_seqlens_q"], options["cu_seqlens_k"] = (_int32([0, len(x) // 5, len(x)]) for x in (q, k))
            options.update(max_seqlen_q=len(q) - len(q) // 5, max_seqlen_k=len(k) - len(k) // 5)
        options.update(deterministic=scenario.deterministic, quantization=scenario.quantization)
        leaves = [x.to(device, copy=True).requires_grad_(scenario.has_backward) for x in operands]
        results = list(torch.ops.flash_attn.fwd(*leaves, **_moved(options, device)))

        exact = [torch.empty(x.shape, dtype=torch.float64) for x in (*results, *operands)]
        reference = Attention.from_arguments(**dict(zip("qkv", operands, strict=True)), **options)
        reference.forward(*exact[:2])
        if scenario.has_backward:
            dout = torch.randn(results[0].shape).to(self.dtype)
            results += torch.autograd.grad(results[0], leaves, dout.to(device))
            reference.backward(dout, None, *exact)
        return dict(zip(("out", "lse", "dq", "dk", "dv"), zip(results, exact, strict=False), strict=False))

    def _serve(self, device: torch.device) -> Comparisons:
        scenario = self.scenario
        q, k, v = self._operands(scenario.seqlen_k)
        lengths = _int32([scenario.seqlen_k - 7, scenario.seqlen_k // 2])
        shared: dict[str, Any] = self._score_options() | {"causal": True}
        arguments: dict[str, Any] = {"cache_seqlens": lengths}
        if scenario.kv_dtype:
            k, v = (k * 4).to(scenario.kv_dtype), (v * 8).to(scenario.kv_dtype)
            shared.update(k_descale=torch.tensor(1 / 4), v_descale=torch.tensor(1 / 8))
        if scenario.page_size:
            k, v = (x.view(-1, scenario.page_size, *x.shape[2:]) for x in (k, v))
            shared["block_table"] = torch.randperm(len(k), dtype=torch.int32).view(BATCH, -1)
        reference = Attention(q.clone(), k.clone(), v.clone(), seqused_k=lengths, **shared)
        if not scenario.kv_dtype and not scenario.page_size:
            arguments.update(self._append_rotated(reference, lengths))
        arguments.update({name.replace("sink", "learnable_sink"): value for name, value in shared.items()})
        q, k, v = q.to(device), k.to(device), v.to(device)
        results = flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **_moved(arguments, device))

        exact = [torch.empty(x.shape, dtype=torch.float64) for x in results]
        reference.forward(*exact)
        return dict(zip(("out", "lse"), zip(results, exact, strict=True), strict=True))

    def _append_rotated(self, reference: Attention, lengths: Tensor) -> dict[str, Tensor]:
        """Appends one token to the reference's cache, and returns the arguments that make the kernels do the same."""
        _, k, v = self._operands(1)
        angles = torch.rand(self.scenario.seqlen_k, 16) * 6
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        for index, position in enumerate(lengths.long()[:, None]):
            reference.q[index] = rotated(reference.q[index], cos, sin, position, True)
            reference.k[index, position] = rotated(k[index], cos, sin, position, True).to(self.dtype)
            reference.v[index, position] = v[index]
        reference.seqused_k = lengths + 1
        return {"k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin}


def _int32(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _moved(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in options.items()}
