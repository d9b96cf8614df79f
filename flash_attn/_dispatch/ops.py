"""Calls into the compiled ops. The stable ABI reaches neither autograd nor Python's exceptions, so this adds both."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from flash_attn._dispatch.library import registry
from flash_attn._dispatch.options import Options, trimmed

_fwd_into = torch.ops.flash_attn._fwd_into.default
_bwd_into = torch.ops.flash_attn._bwd_into.default


def _refuse_tangents(arguments: Sequence[Any]) -> None:
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tree_leaves(arguments)):
        raise NotImplementedError("flash_attn has no forward-mode derivatives (jvp, jacfwd); use reverse mode")


def _translate_error(error: Exception) -> Exception:
    """The error to raise for one that came out of an op: a lack of memory becomes torch.OutOfMemoryError."""
    message = str(error)
    if "bad_alloc" in message:
        return torch.OutOfMemoryError("flash_attn: out of memory on the host")
    if "out of memory" in message and type(error) is not torch.OutOfMemoryError:
        return torch.OutOfMemoryError(message)
    return error


def guarded(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Calls the function, and turns the library's lack of memory into torch.OutOfMemoryError."""
    try:
        return function(*arguments, **named)
    except (RuntimeError, MemoryError) as error:
        raise _translate_error(error) from None


def _guard_the_librarys_ops() -> None:
    """Compiled graphs and inference mode call an op's own object, past every kernel that Python could register."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("flash_attn::"):
            packet = getattr(torch.ops.flash_attn, name.removeprefix("flash_attn::").partition(".")[0])
            for op in (packet, packet.default):
                op._op = update_wrapper(partial(guarded, op._op), op._op)


_guard_the_librarys_ops()


def launch(op: Callable[..., Any], *arguments: Any, writes: Sequence[Tensor] = ()) -> Any:
    """op(*arguments), which overwrites the tensors in `writes`: autograd then knows that their old values are gone.

    Forward-mode tangents are refused.
    """
    if forward_ad._current_level >= 0:
        _refuse_tangents(arguments)
    if torch.compiler.is_compiling():
        return op(*arguments)  # The compiler reads the writes from the schema.
    results = op(*arguments)
    if writes:
        torch.autograd.graph.increment_version(writes)
    return results


def forward_into(q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: Options) -> Tensor:
    """Overwrites out and returns the LSE. It records no gradient."""
    return launch(_fwd_into, q, k, v, out, *trimmed(options), writes=(out,))


def backward_into(
    dout: Tensor,
    dlse: Tensor | None,
    inputs: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    gradients: Sequence[Tensor],
    options: Options,
) -> Tensor:
    """Overwrites the gradients of q, k and v. Returns delta: sum(dout * out) - dlse for each row."""
    return launch(_bwd_into, dout, dlse, *inputs, out, lse, *gradients, *trimmed(options), writes=gradients)


def backward_with_bias_into(
    dout: Tensor, dlse: Tensor | None, tensors: Sequence[Tensor], options: Options, biases: Sequence[Tensor | None]
) -> Tensor:
    """The same for `tensors` from q to dv. It also overwrites the gradients of attn_mask and alibi_slopes."""
    writes = *tensors[-3:], *[tensor for tensor in biases if tensor is not None]
    return launch(_bwd_into, dout, dlse, *tensors, *options, *biases, writes=writes)


def below_autograd(function: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return function(*arguments)


def _redispatch(op: Any, keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
    return below_autograd(guarded, op.redispatch, keyset & torch._C._after_autograd_keyset, *arguments)


def redispatch_in_function(op: Any, keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
    """Runs the rest of an op from the forward() of the Function that register_autograd was given."""
    if not torch._C._are_functorch_transforms_active():
        return _redispatch(op, keyset, *arguments)
    # A Function turns both modes off, which would hide the op from the transforms around this one.
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return _redispatch(op, keyset, *arguments)


def register_autograd(op: Any, function: type[torch.autograd.Function], arrange: Callable[..., Sequence[Any]]) -> None:
    """Makes function.apply(*arrange(keyset, *arguments)) the op's derivative.

    torch.library.register_autograd does not work under torch.func.grad, and drops forward-mode tangents. Here the
    Function acts as a built-in formula does: on one level of the transforms, each time that the dispatcher gets there.
    """
    apply_on_one_level = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def kernel(keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(arguments)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return _redispatch(op, keyset, *arguments)
        with enable_single_level_autograd_function():
            return apply_on_one_level(*arrange(keyset, *arguments))

    registry.impl(op, kernel, "Autograd", with_keyset=True, allow_override=True)
