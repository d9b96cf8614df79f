"""No path drops an option. A new row of the option table fails here until it has a sample, and each path heeds it."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from flash_attn import explain, flash_attn_func, flash_attn_varlen_func
from flash_attn._api.serving import attend_to_cache
from flash_attn._dispatch.autograd import attend
from flash_attn._dispatch.backward import BIASES, OPTION_GRADIENTS
from flash_attn._dispatch.options import TABLE, Options
from flash_attn._dispatch.shortcut import attend_plainly, plain_options
from flash_attn._kernels.manifest import all_instances
from flash_attn._reference.attention import Attention
from tests.api.common import DTYPE, HEAD_DIM, assert_same, cotangent, dense, ragged, with_gradients

ops = torch.ops.flash_attn
each_option = pytest.mark.parametrize("option", TABLE, ids=lambda option: option.name)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


RAGGED = {"cu_seqlens_q": integers(0, 40, 80), "cu_seqlens_k": integers(0, 56, 112)}
DROPOUT = {"dropout_p": 0.2, "rng_state": torch.tensor([1, 2])}
BLOCKS = {"block_mask": integers(2).view(1, 1, 1, 1), "partial_blocks": torch.ones(1, 64, 64, dtype=torch.bool).tril()}
# Each option's value, and the call in which it makes a difference. None: it must make none.
SAMPLES = {
    "softmax_scale": (-0.3, {}),
    "causal": (True, {}),
    "window_left": (9, {}),
    "window_right": (3, {}),
    "softcap": (0.5, {}),
    "alibi_slopes": (torch.tensor([0.1, 0.2, 0.3, 0.4]), {}),
    "sink": (torch.tensor([3.0, 4.0, 5.0, 6.0]), {}),
    "dropout_p": (0.6, DROPOUT),
    "rng_state": (torch.tensor([3, 4]), DROPOUT),
    "deterministic": (True, None),
    "cu_seqlens_q": (integers(0, 10, 80), RAGGED),
    "cu_seqlens_k": (integers(0, 10, 112), RAGGED),
    "max_seqlen_q": (7, None),
    "max_seqlen_k": (7, None),
    "seqused_k": (integers(5, 30), {}),
    "q_descale": (torch.tensor(2.0), {}),
    "k_descale": (torch.tensor([[2.0, 0.5], [1.0, 2.0]]), {}),
    "v_descale": (torch.tensor([0.5]), {}),
    "quantization": ("fp8", None),
    "attention_chunk": (16, {}),
    "seqused_q": (integers(33, 2), {}),
    "sm_margin": (1, None),
    "num_splits": (1, None),
    "leftpad_k": (integers(30, 50), {}),
    "block_table": (integers(1, 0)[:, None], {}),
    "cache_batch_idx": (integers(1, 1), {}),
    "qv": (torch.linspace(-300, 300, 2 * 40 * 4 * HEAD_DIM).sin().view(2, 40, 4, HEAD_DIM).to(DTYPE), {}),
    "gather_kv_indices": (integers(3, -1, 50, 7, 3).expand(2, 40, 5), {}),
    "attn_mask": (torch.arange(56) % 3 > 0, {}),
    "block_mask": (integers(1).view(1, 1, 1, 1), BLOCKS),
    "partial_blocks": (torch.ones(1, 64, 64, dtype=torch.bool).triu(), BLOCKS),
    "qq_bias": (3 * torch.eye(30), {}),
}


def sample_call(backend, option):
    """The inputs, the options with this one among them, and the options without it."""
    value, context = SAMPLES[option.name]
    given = (context or {}) | {option.name: value}
    query = {name: isinstance(x, torch.Tensor) or x for name, x in given.items()}
    shape = {"dtype": DTYPE, "head_dim": HEAD_DIM, "seqlen_q": 40, "seqlen_k": 56, "heads": 4, "heads_k": 2}
    for backward in {False, option.gradient != "inference"}:
        backend.require(**shape, **query, backward=backward)
    inputs = [x.flatten(0, 1) if context is RAGGED else x for x in dense(backend, grad=False)]

    def on_device(options):
        return Options(**{name: x.to(backend.device) if torch.is_tensor(x) else x for name, x in options.items()})

    return inputs, on_device(given), on_device(context or {})


def reference(inputs, options):
    """out, and the gradients of q, k and v."""
    call = Attention.from_arguments(**dict(zip("qkv", inputs, strict=True)), **options._asdict())
    out, *gradients = (torch.empty_like(x, dtype=torch.float64) for x in (inputs[0], *inputs))
    lse = torch.empty_like(out[..., 0].mT)
    call.forward(out, lse)
    if options.qv is None:
        call.backward(cotangent(inputs[0]), None, out, lse, *gradients)
    return out, *gradients


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def by_shortcut(inputs, options):
    ragged = (options.cu_seqlens_q, options.cu_seqlens_k, 0, 0) if options.cu_seqlens_q is not None else ()
    plain = plain_options(options._replace(cu_seqlens_q=None, cu_seqlens_k=None))
    return attend(inputs, options)[0] if plain is None else attend_plainly(*inputs, plain, ragged)


@each_option
@pytest.mark.parametrize("forward", [lambda *call: attend(*call)[0], by_shortcut], ids=["attend", "shortcut"])
def test_the_kernels_and_the_reference_heed_it_in_both_passes(backend, option, forward):
    inputs, options, others = sample_call(backend, option)
    expected, without = reference(inputs, options), reference(inputs, others)
    assert (distance(without[0], expected[0]) > 0.1) == (SAMPLES[option.name][1] is not None)
    actual = [forward(inputs, options)]
    out = forward([x.requires_grad_() for x in inputs], options)
    assert_same([out.detach()], actual)
    if option.gradient == "inference":
        with pytest.raises(RuntimeError, match=f"{option.name} is for inference"):
            out.sum().backward()
    else:
        actual += torch.autograd.grad(out, inputs, cotangent(out))
    assert max(map(distance, actual, expected)) < (0.1 if options.quantization else 0.01)


class Recorder(TorchDispatchMode):
    """Keeps the arguments of this package's ops, by name."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "flash_attn":
            self.calls.append(dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)))
        return op(*arguments, **keywords or {})


def trained(forward):
    def route(inputs, options):
        forward([x.requires_grad_() for x in inputs], options)[0].sum().backward()

    return route


def public_bwd(inputs, options):
    names = {argument.name for argument in ops.bwd.default._schema.arguments}
    results = ops.fwd(*inputs, *options)
    ops.bwd(results[0], *inputs, *results, **{name: x for name, x in options._asdict().items() if name in names})


def transformed(inputs, options):
    torch.vmap(torch.func.grad(lambda q: attend([q, *inputs[1:]], options)[0].sum()))(inputs[0][None])


def cached(inputs, options):
    attend_to_cache(*inputs, (None, None, None, None, None, None, True), options)


# Each route, and how many op calls it makes.
ROUTES = {
    "no_gradient": (attend, 1),
    "cache": (cached, 1),
    "eager": (trained(attend), 2),
    "op": (trained(lambda inputs, options: ops.fwd(*inputs, *options)), 2),
    "bwd": (public_bwd, 2),
    "torch.func": (transformed, 2),
}


@pytest.mark.native
@each_option
def test_every_route_hands_it_to_the_ops(backend, option):
    for name, (route, calls) in ROUTES.items():
        if (calls == 2 and option.gradient == "inference") or (name == "bwd" and option.gradient == "forward"):
            continue
        inputs, options, _ = sample_call(backend, option)
        with Recorder() as recorder:
            route(inputs, options)
        seen, value = [call.get(option.name) for call in recorder.calls], getattr(options, option.name)
        assert len(seen) == calls, name
        assert all((torch.as_tensor(x == value)).all() for x in seen), name


@pytest.mark.native
def test_plain_calls_take_the_shortcut_and_get_the_same_bits(backend):
    backend.require(dtype=DTYPE, head_dim=HEAD_DIM, varlen=True, softcap=2.0, deterministic=True, backward=True)
    *tokens, cu = ragged(backend)
    options = {"softcap": 2.0, "window_size": (9, 3), "attention_chunk": 16, "deterministic": True}
    for function, inputs, batch in (
        (flash_attn_func, dense(backend), ()),
        (flash_attn_varlen_func, tokens, (cu, cu, 40, 40)),
    ):
        forward = functools.partial(function, **options)
        assert forward(*inputs, *batch).grad_fn.name() == "PlainAttentionBackward"
        general = with_gradients(functools.partial(forward, return_attn_probs=True), *inputs, *batch)
        assert_same(with_gradients(forward, *inputs, *batch), general)
    meta = torch.empty(2, 9, 4, 8, device="meta", requires_grad=True)
    assert torch.autograd.grad(flash_attn_func(meta, meta, meta).sum(), meta)[0].shape == meta.shape


@pytest.mark.native
@pytest.mark.parametrize("grad", [False, True])
def test_a_graph_traced_before_dispatch_keeps_the_gradient(backend, grad):
    backend.require(dtype=DTYPE, head_dim=HEAD_DIM, deterministic=True, backward=True)

    def layer(q, k, v):
        return q + flash_attn_func(q, k, v, deterministic=True)

    traced, inputs = make_fx(layer, pre_dispatch=True)(*dense(backend, grad=grad)), dense(backend)
    assert_same(with_gradients(traced, *inputs), with_gradients(layer, *inputs))


def test_remembered_options_never_hide_a_tensors_new_value(backend):
    backend.require(dtype=DTYPE, head_dim=HEAD_DIM)
    inputs, side, scale = dense(backend, grad=False), torch.tensor(3), torch.tensor(0.5)
    for left, factor in ((3, 0.5), (9, 0.25)):
        actual = flash_attn_func(*inputs, softmax_scale=scale.fill_(factor), window_size=(side.fill_(left), 0))
        assert_same([actual], [flash_attn_func(*inputs, softmax_scale=factor, window_size=(left, 0))])


@pytest.mark.native
def test_compiled_calls_keep_every_option(backend):
    for option in TABLE:
        inputs, options, _ = sample_call(backend, option)
        torch.compiler.reset()
        assert_same(torch.compile(attend, fullgraph=True, backend="eager")(inputs, options), attend(inputs, options))


@pytest.mark.parametrize("arch", ["sm80", "sm90", "gfx942"])
def test_the_planner_sees_it(arch):
    features = {instance.name: instance.features for instance in all_instances()}
    for option in TABLE:
        value = SAMPLES[option.name][0]
        query = {option.name: isinstance(value, torch.Tensor) or value, "head_dim": 64}
        forward, backward = (explain(arch, backward=direction, **query) for direction in (False, True))
        assert forward.supported or option.name in ("quantization", "qv", "sm_margin"), option.name
        assert backward.supported == (forward.supported and option.gradient != "inference"), option.name
        for kernel in (*forward.kernels, *backward.kernels):
            assert features[kernel.name].value & option.feature == option.feature, (option.name, kernel.name)


def test_each_differentiable_option_has_a_formula():
    assert {option.name for option in TABLE if option.gradient == "differentiable"} == {*BIASES, *OPTION_GRADIENTS}


def test_the_public_schemas_only_grow():
    shared = (
        "softmax_scale causal window_left window_right softcap alibi_slopes sink dropout_p rng_state deterministic "
        "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_k"
    )
    released = {
        ops.fwd: f"q k v {shared} q_descale k_descale v_descale quantization attention_chunk seqused_q sm_margin",
        ops.bwd: f"dout q k v out lse {shared} dlse quantization attention_chunk seqused_q sm_margin",
    }
    for op, names in released.items():
        assert " ".join(argument.name for argument in op.default._schema.arguments).startswith(names)
