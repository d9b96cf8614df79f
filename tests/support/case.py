"""One attention call, described by shapes and flags alone."""

from dataclasses import dataclass, replace

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}
STORED = DTYPES | FP8_DTYPES


@dataclass(frozen=True)
class Case:
    dtype: str = "bf16"
    head_dim: int = 128
    head_dim_v: int = 0  # 0: the same as head_dim.
    len_q: int | tuple[int, ...] = 150  # Tuples make the batch ragged.
    len_k: int | tuple[int, ...] = 210
    batch: int = 1  # Of a dense case.
    heads: int = 2
    heads_k: int = 0  # 0: the same as heads.
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    scale: float | None = None
    softcap: float = 0.0
    alibi: str = ""  # "head" for (H,) slopes, "batch" for (B, H).
    dropout: float = 0.0
    sink: bool = False
    descales: bool = False  # Forward only.
    page_size: int = 0  # Forward only.
    deterministic: bool = False
    dlse: bool = False  # Whether a gradient arrives through the LSE.
    used_k: tuple[int, ...] | None = None  # seqused_k; the other keys hold NaN.
    margins: tuple[int, int] = (0, 0)  # Ragged rows before the first boundary and after the last; their keys hold NaN.
    max_seqlen: int | None = None  # In place of the true maxima.
    gain: float = 1.0  # On q and k.
    layouts: tuple[str, ...] = ("contiguous",)  # Dealt in turn to q, k, v, out, dout, dq, dk and dv.
    seed: int = 0
    quantization: str | None = None
    q_dtype: str = ""  # The FP8 encoding in which q is handed over. Forward only.
    kv_dtype: str = ""  # The same for k and v.
    chunk: int = 0  # attention_chunk.
    used_q: tuple[int, ...] | None = None  # seqused_q; the other rows of q and dout hold NaN.
    mask: str = ""  # A boolean one, of a dense case: "random" or "squares" as attn_mask, or "blocks" as block_mask.
    bias: str = ""  # A float attn_mask: "own" in the case's dtype, or "fp32". It combines with "blocks".
    mask_axes: str = "bhqk"  # Along the others, both broadcast.
    mask_layout: str = "contiguous"
    mask_block: tuple[int, int] = (128, 128)
    learned: bool = False  # Whether the bias and the slopes get gradients.
    qq_bias: int = 0  # Its side. Forward only.

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def torch_dtype(self):
        return DTYPES[self.dtype]

    @property
    def stored_dtypes(self):
        """Of q, k and v."""
        return [STORED[name or self.dtype] for name in (self.q_dtype, self.kv_dtype, self.kv_dtype)]

    @property
    def value_dim(self):
        return self.head_dim_v or self.head_dim

    @property
    def kv_heads(self):
        return self.heads_k or self.heads

    @property
    def ragged(self):
        return isinstance(self.len_q, tuple)

    @property
    def lengths_q(self):
        return self.len_q if self.ragged else (self.len_q,) * self.batch

    @property
    def lengths_k(self):
        return self.len_k if self.ragged else (self.len_k,) * self.batch

    @property
    def sequences(self):
        return len(self.lengths_q)

    @property
    def scores(self):
        return self.heads * sum(q * k for q, k in zip(self.lengths_q, self.lengths_k, strict=True))

    @property
    def general(self):
        """Whether it needs the kernel variant that carries the rare score features."""
        return bool(self.softcap or self.alibi or self.dropout or (self.scale is not None and self.scale <= 0))

    @property
    def forward_only(self):
        return bool(
            self.qq_bias or self.descales or self.page_size or self.kv_dtype or self.quantization not in (None, "fp8")
        )

    @property
    def label(self):
        """The part of a test's id that tells kernel instances apart, such as `bf16-d192v128-general`."""
        size = f"d{self.head_dim}" + (f"v{self.value_dim}" if self.value_dim != self.head_dim else "")
        dtypes = "-".join(filter(None, (self.quantization, self.q_dtype or self.dtype, self.kv_dtype)))
        kind = "masked" if self.mask or self.bias or self.learned else "general" if self.general else "plain"
        return f"{dtypes}-{size}-{'paged' if self.page_size else kind}"

    def query(self, backward):
        """The keyword arguments of `flash_attn.explain`."""
        return {
            "backward": backward,
            "dtype": self.stored_dtypes[0],
            "kv_dtype": self.stored_dtypes[1],
            "head_dim": self.head_dim,
            "head_dim_v": self.value_dim,
            "batch": self.sequences,
            "seqlen_q": max(self.lengths_q, default=0),
            "seqlen_k": max(self.lengths_k, default=0),
            "heads": self.heads,
            "heads_k": self.kv_heads,
            "causal": self.causal,
            "window_size": self.window,
            "attention_chunk": self.chunk,
            "softmax_scale": self.scale,
            "softcap": self.softcap,
            "alibi": bool(self.alibi),
            "dropout_p": self.dropout,
            "varlen": self.ragged,
            "seqused_q": self.used_q is not None,
            "seqused_k": self.used_k is not None,
            "page_size": self.page_size or None,
            "deterministic": self.deterministic,
            "quantization": self.quantization,
            "attn_mask": torch.float32 if self.bias else self.mask in ("random", "squares"),
            "block_mask": self.mask == "blocks",
            "qq_bias": bool(self.qq_bias),
            "bias_gradient": self.learned,
        }

    def __repr__(self):
        changed = (f"{name}={value!r}" for name, value in vars(self).items() if value != getattr(Case, name))
        return f"Case({', '.join(changed)})"
