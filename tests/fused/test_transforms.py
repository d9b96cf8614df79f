"""The fused ops under torch.compile, torch.func, CUDA graphs, and at sizes past 32 bits."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from flash_attn import merge_attention
from flash_attn.ops.activations import swiglu
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.ops.triton.layer_norm import layer_norm_fn, layer_norm_linear_fn, rms_norm_fn
from tests.fused.common import both_passes, laid_out, normal


def labels_for(x):
    return torch.arange(len(x), device=x.device)


# Each maps (x, y), both (rows, 24), to one tensor.
FUNCTIONS = {
    "cross_entropy": lambda x, y: cross_entropy_loss(x + y, labels_for(x), None, 0.1, inplace_backward=True)[0],
    "norm": lambda x, y: torch.cat(layer_norm_fn(x, y[0], y[1], y, prenorm=True)),
    "norm_and_linear": lambda x, y: layer_norm_linear_fn(x, y[0], None, y, None),
    "swiglu": swiglu,
    "merge": lambda x, y: merge_attention([x[:, None], y[:, None]], [y.T[:1], x.T[:1]])[0],
}
every_op = pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "norm_and_linear"])


@pytest.fixture
def inputs(backend):
    return list(normal(backend, 2, 6, 24, dtype=torch.float32))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_passes_equal_eager_ones_at_any_number_of_rows(backend, name):
    torch.compiler.reset()
    compiler = "inductor" if backend.is_gpu else "aot_eager"
    compiled = torch.compile(FUNCTIONS[name], fullgraph=True, dynamic=True, backend=compiler)
    for rows in (6, 9):
        inputs = [normal(backend, rows, 24, dtype=torch.float32) for _ in range(2)]
        expected, douts = both_passes(FUNCTIONS[name], inputs)
        torch.testing.assert_close(both_passes(compiled, inputs, douts)[0], expected)


def test_compiled_dropout_has_one_mask_for_both_passes(backend):
    def function(x):
        return rms_norm_fn(x, x[0].detach(), None, dropout_p=0.5, prenorm=True)[1]

    x = normal(backend, 6, 24).requires_grad_()
    total = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    total.sum().backward()
    assert torch.equal(total, x * x.grad) and x.grad.unique().tolist() == [0, 2]


@every_op
def test_fake_kernels_and_schemas_tell_the_truth(inputs, name):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "flash_attn":
                calls.append((op, torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)))
            return op(*arguments, **keywords or {})

    with Recorder():
        both_passes(FUNCTIONS[name], inputs)
    assert len(calls) == 2
    for op, arguments in calls:
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@every_op
def test_vmap_and_grad_equal_a_loop(backend, name):
    xs, ys = normal(backend, 2, 3, 6, 24, dtype=torch.float32)

    def loss(x, y):
        return FUNCTIONS[name](x, y).sin().sum()

    one = torch.ones((), device=backend.device)
    _, *expected = map(
        torch.stack, zip(*[both_passes(loss, pair, [one])[0] for pair in zip(xs, ys, strict=True)], strict=True)
    )
    torch.testing.assert_close(list(torch.vmap(torch.func.grad(loss, (0, 1)))(xs, ys)), expected)
    torch.testing.assert_close(both_passes(lambda *all: torch.vmap(loss)(*all).sum(), (xs, ys), [one])[0][1:], expected)


@every_op
def test_forward_mode_and_double_backward_raise(inputs, name):
    function, (x, y) = FUNCTIONS[name], inputs
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, (x, y), (y, x))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        function(forward_ad.make_dual(x, y), y)
    (gradient,) = torch.autograd.grad(function(x.requires_grad_(), y).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        gradient.square().sum().backward()


@pytest.mark.gpu
@every_op
def test_a_captured_graph_follows_new_inputs(inputs, name):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _, douts = both_passes(FUNCTIONS[name], inputs)
    with torch.cuda.graph(graph, stream=stream):
        captured, _ = both_passes(FUNCTIONS[name], inputs, douts)
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(captured, both_passes(FUNCTIONS[name], inputs, douts)[0], rtol=0, atol=0)


@pytest.mark.gpu
def test_each_replay_draws_new_dropout(inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, mask, _ = rms_norm_fn(inputs[0], inputs[1][0], None, dropout_p=0.5, return_dropout_mask=True)
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert not torch.equal(mask, first)


@pytest.mark.gpu
def test_cross_entropy_in_place_needs_no_memory_beside_the_logits(backend):
    logits = normal(backend, 512, 8191).requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(cross_entropy_loss(logits, labels_for(logits), inplace_backward=True)[0].sum(), logits)
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 100


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cross_entropy", "norm", "swiglu", "merge"])
def test_rows_more_than_four_billion_elements_apart(backend, name):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB")
    far = torch.empty((1 << 32) + 4096, dtype=torch.bfloat16, device=backend.device).as_strided((3, 24), (1 << 31, 1))
    x, y = normal(backend, 2, 3, 24)
    function = (
        FUNCTIONS[name] if name != "cross_entropy" else lambda x, y: cross_entropy_loss(x, labels_for(x))[0] * y[0, 0]
    )
    expected, douts = both_passes(function, (laid_out(x, "padded"), y))
    torch.testing.assert_close(both_passes(function, (far.copy_(x), y), douts)[0], expected, rtol=0, atol=0)
