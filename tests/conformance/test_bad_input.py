"""A bad argument raises at once, names itself, and changes no tensor."""

import pytest
import torch

import flash_attn  # noqa: F401  (registers the ops)
from tests.support.case import Case
from tests.support.inputs import Inputs


def changed(names, change):
    return lambda given: {name: change(given[name]) for name in names.split()}


def added(**values):
    return lambda given: {
        name: value.to(given["q"].device) if torch.is_tensor(value) else value for name, value in values.items()
    }


def widened(x):
    return x.repeat_interleave(10, dim=-1)


BOTH_PASSES = {
    "float64": (changed("q k v out dout dq dk dv", torch.Tensor.double), r"\bq\b.*(float64|Double)"),
    "integers": (changed("q", torch.Tensor.int), r"\bq\b"),
    "mixed_dtypes": (changed("k", torch.Tensor.half), r"\bk\b"),
    "rank": (changed("v", lambda x: x[None]), r"\bv\b"),
    "head_count": (changed("k v dk dv", lambda x: x.repeat_interleave(2, dim=-2)[..., :3, :]), r"head"),
    "value_heads": (changed("v dv", lambda x: x[..., :1, :]), r"\bv\b"),
    "head_size_over_512": (changed("q k v out dout dq dk dv", widened), r"(?s)(?=.*640)(?=.*512)"),
    "key_head_size": (changed("k dk", lambda x: x[..., :32]), r"\bk\b"),
    "value_length": (changed("v dv", lambda x: x[..., 1:, :, :]), r"\bv\b"),
    "out_shape": (changed("out", lambda x: x[..., :32]), r"\bout\b"),
    "dropout_of_1": (added(dropout_p=1.0, rng_state=torch.zeros(2, dtype=torch.int64)), "dropout_p"),
    "negative_dropout": (added(dropout_p=-0.1), "dropout_p"),
    "dropout_without_seed": (added(dropout_p=0.1), "rng_state"),
    "short_seed": (added(dropout_p=0.1, rng_state=torch.zeros(1, dtype=torch.int64)), "rng_state"),
    "nan_softcap": (added(softcap=float("nan")), "softcap"),
    "nan_scale": (added(softmax_scale=float("nan")), "softmax_scale"),
    "slopes_shape": (added(alibi_slopes=torch.ones(3)), "alibi_slopes"),
    "slopes_dtype": (added(alibi_slopes=torch.ones(4, dtype=torch.int32)), "alibi_slopes"),
    "seqused_shape": (added(seqused_k=torch.ones(3, dtype=torch.int32)), "seqused_k"),
    "seqused_dtype": (added(seqused_k=torch.ones(2)), "seqused_k"),
    "seqused_q_shape": (added(seqused_q=torch.ones(3, dtype=torch.int32)), "seqused_q"),
    "negative_chunk": (added(attention_chunk=-1), "attention_chunk"),
    "negative_sm_margin": (added(sm_margin=-1), "sm_margin"),
    "ragged_cache_batch_idx": (added(cache_batch_idx=torch.ones(2, dtype=torch.int32)), "cache_batch_idx"),
    "sink_shape": (added(sink=torch.ones(3)), "sink"),
}
RAGGED = {
    "int64_boundaries": (changed("cu_seqlens_q", torch.Tensor.long), "cu_seqlens_q"),
    "boundary_counts": (changed("cu_seqlens_k", lambda x: x[:2]), "cu_seqlens_k"),
    "no_boundaries": (changed("cu_seqlens_q cu_seqlens_k", lambda x: x[:0]), "cu_seqlens"),
    "one_side_only": (added(cu_seqlens_q=None), "cu_seqlens"),
}
BACKWARD = {
    "dout_shape": (changed("dout", lambda x: x[..., :32]), "dout"),
    "lse_dtype": (changed("lse", torch.Tensor.double), "lse"),
    "lse_shape": (changed("lse", lambda x: x[..., 1:]), "lse"),
    "dk_shape": (changed("dk", lambda x: x[..., :1, :]), "dk"),
    "dq_dtype": (changed("dq", torch.Tensor.half), "dq"),
}
FAULTS = [
    pytest.param(direction, *fault, id=f"{direction}-{name}")
    for direction, faults in (("forward", BOTH_PASSES | RAGGED), ("backward", BOTH_PASSES | RAGGED | BACKWARD))
    for name, fault in faults.items()
]


def assert_refused(backend, direction, spoil, message):
    inputs = Inputs(Case(head_dim=64, len_q=(5, 9), len_k=(7, 3), heads=4, heads_k=2))
    given = {name: getattr(inputs, name).to(backend.device) for name in ("q", "k", "v", "dout")}
    results = {"out": "dout", "dq": "q", "dk": "k", "dv": "v"}
    given |= {name: torch.full_like(given[like], 7) for name, like in results.items()}
    given |= {"lse": torch.zeros(4, 14, device=backend.device), "dlse": None} | inputs.op_options(backend.device)
    given |= spoil(given)
    op = torch.ops.flash_attn._fwd_into if direction == "forward" else torch.ops.flash_attn._bwd_into
    wanted = {argument.name for argument in op.default._schema.arguments}
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        op(**{name: value for name, value in given.items() if name in wanted})
    assert all((given[name] == 7).all() for name in results)


@pytest.mark.parametrize(("direction", "spoil", "message"), FAULTS)
def test_bad_argument(backend, direction, spoil, message):
    assert_refused(backend, direction, spoil, message)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", ["k", "out", "cu_seqlens_q"])
def test_tensor_left_on_the_host(backend, direction, name):
    assert_refused(backend, direction, changed(name, torch.Tensor.cpu), rf"\b{name}\b")


@pytest.mark.gpu
def test_fp32_is_refused_on_a_gpu(backend):
    if backend.reference:
        pytest.skip("the reference takes fp32 anywhere")
    assert_refused(backend, "forward", changed("q k v out", torch.Tensor.float), "float32|fp32")
