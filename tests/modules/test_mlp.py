"""Linear layers and MLPs, against their formulas."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from flash_attn.modules.mlp import FusedMLP, GatedMlp, Mlp
from flash_attn.ops import fused_dense
from flash_attn.ops.triton.linear import triton_dgrad_act, triton_linear_act
from flash_attn.ops.triton.mlp import FusedDenseSqreluDense, FusedDenseSqreluDenseFunc
from tests.modules.common import assert_close, both_passes

pytestmark = pytest.mark.native

ACTIVATIONS = {
    "gelu_approx": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "sqrelu": lambda x: F.relu(x) ** 2,
}


def assert_is_mlp(function, layer, activation):
    x, parameters = torch.randn(2, 5, 24, device=layer.fc1.weight.device), list(layer.parameters())
    expected = both_passes(lambda x: layer.fc2(activation(layer.fc1(x))), [x], parameters)
    assert_close(both_passes(function, [x], parameters), expected)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_fused_mlp(backend, activation, level):
    layer = FusedMLP(24, 40, 16, bias2=False, activation=activation, checkpoint_lvl=level, device=backend.device)
    assert_is_mlp(layer, layer, ACTIVATIONS[activation])


@pytest.mark.parametrize(("level", "hidden_tensors", "gemms"), [(0, 2, 6), (1, 1, 6), (2, 0, 7)])
def test_each_checkpoint_level_trades_memory_for_the_work_that_it_names(level, hidden_tensors, gemms):
    layer, x = FusedMLP(24, 40, checkpoint_lvl=level), torch.randn(7, 24, requires_grad=True)
    saved = []
    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
            out = layer(x)
        out.sum().backward()
    assert saved.count((7, 40)) == hidden_tensors
    assert counter.get_total_flops() == gemms * 2 * 7 * 24 * 40


@pytest.mark.parametrize("level", [1, 2])
def test_recomputation_keeps_autocast(level):
    layer, x = FusedMLP(24), torch.randn(7, 24)

    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x)

    expected = both_passes(run, [x], layer.parameters())
    layer.checkpoint_lvl = level
    torch.testing.assert_close(both_passes(run, [x], layer.parameters()), expected, atol=0, rtol=0)


def test_the_other_names_of_a_fused_mlp():
    layer = FusedDenseSqreluDense(24, checkpoint_lvl=1)
    parameters = list(layer.parameters())
    assert_is_mlp(layer, layer, ACTIVATIONS["sqrelu"])
    assert_is_mlp(lambda x: FusedDenseSqreluDenseFunc.apply(x, *parameters, 2), layer, ACTIVATIONS["sqrelu"])
    assert_is_mlp(lambda x: fused_dense.FusedMLPFunc.apply(x, *parameters, "relu", False), layer, F.relu)


@pytest.mark.parametrize("activation", [F.sigmoid, F.silu, F.gelu])
def test_a_gated_mlp_gates_its_first_half_by_its_second(backend, activation):
    layer = GatedMlp(24, activation=activation, multiple_of=20, device=backend.device)
    assert layer.fc1.weight.shape == (160, 24)
    assert_is_mlp(layer, layer, lambda hidden: hidden[..., :80] * activation(hidden[..., 80:]))


@pytest.mark.parametrize("kind", [Mlp, GatedMlp, FusedMLP, fused_dense.FusedDense])
def test_return_residual_adds_the_input(kind):
    layer, x = kind(24, 24, return_residual=True), torch.randn(3, 24)
    out, residual = layer(x)
    layer.return_residual = False
    assert torch.equal(residual, x) and torch.equal(out, layer(x))


@pytest.mark.parametrize("name", ["id", "gelu", "gelu_approx", "squared_relu"])
def test_the_halves_of_a_hand_written_backward_pass(name):
    activation = ({"id": torch.clone, "gelu": F.gelu, "squared_relu": ACTIVATIONS["sqrelu"]} | ACTIVATIONS)[name]
    x, weight, bias, dout = torch.randn(2, 5, 8), torch.randn(8, 8), torch.randn(8), torch.randn(2, 5, 8)
    hidden = F.linear(x, weight, bias).requires_grad_()
    assert_close(triton_linear_act(x, weight, bias, name, True), (activation(hidden), hidden))
    assert_close(triton_linear_act(x, weight, bias, name), activation(hidden))
    (expected,) = torch.autograd.grad(F.linear(activation(hidden), weight), hidden, dout)
    assert_close(triton_dgrad_act(dout, weight, name, hidden.detach()), expected)
