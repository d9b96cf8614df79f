"""The backward ops that return new tensors: the private one that takes every option, and the public bwd over it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.arguments import unpack
from flash_attn._dispatch.fake import empty_alike, empty_lse
from flash_attn._dispatch.library import registry
from flash_attn._dispatch.no_gradient import register_no_gradient
from flash_attn._dispatch.ops import backward_into, backward_with_bias_into
from flash_attn._dispatch.options import TABLE, Options, schema


def _sink_gradient(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    share = torch.where(lse.isinf(), 0.0, torch.exp(sink.float()[:, None] - lse))
    return (share * -delta).sum((0, 2) if lse.dim() == 3 else 1).to(sink.dtype)


# The options that the table calls differentiable. The kernels sum the gradients of these two.
BIASES = "attn_mask", "alibi_slopes"
# The others' follow from their value, the LSE and delta.
OPTION_GRADIENTS = {"sink": _sink_gradient}


def packed_gradients(
    dout: Tensor, dlse: Tensor | None, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, ...]:
    """A gradient for each of (q, k, v), (q, kv) or (qkv,), written in place, and then delta."""
    gradients = [empty_alike(tensor) for tensor in inputs]
    return *gradients, backward_into(dout, dlse, unpack(inputs), out, lse, unpack(gradients), options)


# Returns dq, dk, dv and delta.
registry.define(
    f"_bwd(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {schema()}) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
private_bwd = torch.ops.flash_attn._bwd.default


@torch.library.impl("flash_attn::_bwd", "CompositeExplicitAutograd", lib=registry)
def _kernel(dout: Tensor, dlse: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    q, k, v, out, lse, *options = rest
    return packed_gradients(dout, dlse, (q, k, v), out, lse, Options(*options))


@torch.library.register_fake("flash_attn::_bwd", lib=registry)
def _fake(dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return empty_alike(q), empty_alike(k), empty_alike(v), empty_lse(q)


# Also returns the gradients of BIASES. One that is not wanted is empty.
registry.define(
    "_bwd_with_bias(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, bool[] wanted, "
    f"{schema()}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
bwd_with_bias = torch.ops.flash_attn._bwd_with_bias.default


def _empty_bias_gradients(q: Tensor, wanted: Sequence[bool], options: Options) -> list[Tensor]:
    biases = (getattr(options, name) for name in BIASES)
    return [x.new_empty(x.shape) if want else q.new_empty(0) for x, want in zip(biases, wanted, strict=True)]


@torch.library.impl("flash_attn::_bwd_with_bias", "CompositeExplicitAutograd", lib=registry)
def _kernel_with_bias(dout: Tensor, dlse: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    q, k, v, out, lse, wanted, *values = rest
    options = Options(*values)
    gradients, biases = [empty_alike(x) for x in (q, k, v)], _empty_bias_gradients(q, wanted, options)
    written = [x if want else None for x, want in zip(biases, wanted, strict=True)]
    return *gradients, backward_with_bias_into(dout, dlse, (q, k, v, out, lse, *gradients), options, written), *biases


@torch.library.register_fake("flash_attn::_bwd_with_bias", lib=registry)
def _fake_with_bias(dout: Tensor, dlse: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    q, k, v, _, _, wanted, *values = rest
    return *_fake(dout, dlse, q, k, v), *_empty_bias_gradients(q, wanted, Options(*values))


for _op in (private_bwd, bwd_with_bias):
    register_no_gradient(_op, "flash_attn has no double backward: its gradients cannot be differentiated again")

# The public op takes the options that the backward pass reads. Its schema is fixed up to quantization.
_READ = [option for option in TABLE if option.gradient in ("constant", "differentiable")]
_DLSE_PLACE = [option.name for option in _READ].index("quantization")
registry.define(
    f"bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {schema(_READ[:_DLSE_PLACE])}, "
    f"Tensor? dlse=None, {schema(_READ[_DLSE_PLACE:])}) -> (Tensor, Tensor, Tensor, Tensor)"
)
_BWD_NAMES = [argument.name for argument in torch.ops.flash_attn.bwd.default._schema.arguments[6:]]


def _public_bwd(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> tuple:
    given = dict(zip(_BWD_NAMES, rest, strict=False))
    dlse = given.pop("dlse", None)
    options = Options(**given)
    # Without a dlse, the FP8 backward centres K for dq. That is right only if each row of dS sums to zero over k, and
    # here out and the LSE may cover more keys than k.
    if options.quantization is not None and dlse is None:
        dlse = torch.zeros_like(lse)
    *gradients, delta = private_bwd(dout, dlse, q, k, v, out, lse, *options)
    return *gradients, q.new_empty(0) if options.sink is None else _sink_gradient(options.sink, lse, delta)


registry.impl("bwd", _public_bwd, "CompositeImplicitAutograd")
registry.impl("bwd", _public_bwd, "FuncTorchBatchedDecomposition")
