"""layers.rotary and ops.triton.rotary, against complex multiplication."""

import pytest
import torch

from flash_attn.layers import rotary
from flash_attn.ops.triton.rotary import apply_rotary
from tests.api.common import indices, with_gradients


def turned(x, angles, interleaved=False, gain=1.0):
    """x is (..., length, heads, size) and angles (..., length, pairs)."""
    pairs = angles.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = torch.complex(x[..., first], x[..., second]) * (gain * torch.exp(1j * angles)).unsqueeze(-2)
    result = x.clone()
    result[..., first], result[..., second] = product.real, product.imag
    return result


@pytest.fixture
def angles(backend):
    return 6 * torch.rand(30, 8, device=backend.device)


def noise(backend, *shape):
    return torch.randn(*shape, 24, device=backend.device, requires_grad=True)


def assert_agree(function, truth, *inputs):
    torch.testing.assert_close(with_gradients(function, *inputs), with_gradients(truth, *inputs))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_offsets_of_either_kind(backend, angles, interleaved, inplace):
    steps = torch.arange(9, device=backend.device)
    for offsets in (5, torch.tensor([21, 0], device=backend.device)):
        positions = steps + (offsets[:, None] if torch.is_tensor(offsets) else offsets)

        def rotate(x, offsets=offsets):
            x = x.clone()
            result = rotary.apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, inplace, offsets)
            assert (result.data_ptr() == x.data_ptr()) == inplace
            return result

        assert_agree(rotate, lambda x, at=positions: turned(x, angles[at], interleaved), noise(backend, 2, 9, 3))


def test_ragged_sequences_restart_and_conjugating_undoes(backend, angles):
    x, cu_seqlens = noise(backend, 7, 3).detach(), indices(backend, [0, 3, 3, 7])
    result = apply_rotary(x, angles.cos(), angles.sin(), 0, cu_seqlens, 4)
    torch.testing.assert_close(result, turned(x, angles[[0, 1, 2, 0, 1, 2, 3]]))
    torch.testing.assert_close(apply_rotary(result, angles.cos(), angles.sin(), 0, cu_seqlens, 4, conjugate=True), x)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", ["offsets", "ragged", "packed"])
def test_learned_angles_and_second_derivatives(backend, angles, layout, interleaved):
    offsets, cu_seqlens = indices(backend, [21, 0]), indices(backend, [0, 3, 7])
    positions = offsets[:, None] + torch.arange(9, device=backend.device)

    def rotate(x, angles):
        cos, sin = angles.cos(), angles.sin()
        if layout == "packed":
            return rotary.apply_rotary_emb_qkv_(x.clone(), cos, sin, cos, -sin, interleaved, offsets)
        ragged = cu_seqlens if layout == "ragged" else None
        return rotary.apply_rotary_emb(x, cos, sin, interleaved, False, offsets, ragged)

    def truth(x, angles):
        if layout == "packed":
            turns = [turned(x[:, :, n], sign * angles[positions], interleaved) for n, sign in enumerate((1, -1, 0))]
            return torch.stack(turns, 2)
        if layout == "ragged":  # The last token is in no sequence.
            return torch.cat((turned(x[:7], angles[[21, 22, 23, 0, 1, 2, 3]], interleaved), x[7:]))
        return turned(x, angles[positions], interleaved)

    def derivatives(function):
        first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    shape = {"offsets": (2, 9, 3), "ragged": (8, 3), "packed": (2, 9, 3, 2)}[layout]
    inputs = noise(backend, *shape), angles.requires_grad_()
    assert_agree(rotate, truth, *inputs)
    torch.testing.assert_close(derivatives(rotate), derivatives(truth), atol=1e-3, rtol=1e-3)


@pytest.mark.native
def test_learned_angles_when_compiled(backend, angles):
    def rotate(x, angles):
        return rotary.apply_rotary_emb(x * 1, angles.cos(), angles.sin(), inplace=True)

    compiled = torch.compile(rotate, fullgraph=True, backend="aot_eager")
    assert_agree(compiled, lambda x, angles: turned(x, angles), noise(backend, 2, 30, 3), angles.requires_grad_())


def test_tables_that_are_too_short_are_refused(backend, angles):
    with pytest.raises(RuntimeError, match="cos has 30 positions; the tokens need 22 to 30"):
        apply_rotary(noise(backend, 2, 9, 3), angles.cos(), angles.sin(), 22)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_version_agrees(backend, angles, interleaved):
    x = noise(backend, 2, 30, 3)
    actual = rotary.apply_rotary_emb_torch(x, angles.cos(), angles.sin(), interleaved)
    torch.testing.assert_close(actual, turned(x, angles, interleaved))


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("layout", ["qkv", "head_major_qkv", "grouped", "q_and_kv"])
def test_the_module_turns_queries_and_keys_and_not_values(backend, layout, scale_base):
    module = rotary.RotaryEmbedding(16, base=100, scale_base=scale_base, device=backend.device)
    fractions, positions = (
        torch.arange(8, device=backend.device) / 8,
        torch.arange(3, 12, device=backend.device)[:, None],
    )
    angles = positions / 100**fractions
    gain = ((fractions + 0.4) / 1.4) ** ((positions - 6) / scale_base) if scale_base else 1.0

    def rotate(qkv):
        qkv = qkv.clone()
        if layout == "grouped":
            return module(qkv.flatten(2, 3), seqlen_offset=3, num_heads_q=2).unflatten(2, (3, 2))
        if layout == "q_and_kv":
            q, kv = module(*(x.squeeze(2) for x in qkv.split([1, 2], 2)), seqlen_offset=3)
            return torch.cat((q[:, :, None], kv), 2)
        return module(qkv if layout == "qkv" else qkv.transpose(2, 3).contiguous().transpose(2, 3), seqlen_offset=3)

    def truth(qkv):
        q, k, v = qkv.unbind(2)
        return torch.stack((turned(q, angles, gain=gain), turned(k, angles, gain=1 / gain), v), 2)

    with torch.inference_mode():
        module(torch.zeros(1, 12, 3, 1, 24, device=backend.device))  # These tables must not be reused for training.
    assert_agree(rotate, truth, noise(backend, 2, 9, 3, 2))


def test_a_cast_module_keeps_exact_angles():
    exact, cast = rotary.RotaryEmbedding(16), rotary.RotaryEmbedding(16, pos_idx_in_fp32=True).bfloat16()
    for module in (exact, cast):
        module._update_cos_sin_cache(5000, device=torch.device("cpu"), dtype=torch.bfloat16)
    assert torch.equal(exact._sin_cached, cast._sin_cached)


@pytest.mark.native
def test_a_leaf_turns_in_place_when_compiled(backend, angles):
    def rotate(qkv):
        return rotary.apply_rotary_emb_qkv_(qkv, angles.cos(), angles.sin())

    eager = noise(backend, 2, 9, 3, 2)
    ours = eager.detach().clone().requires_grad_()
    compiled = torch.compile(rotate, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, ours), with_gradients(rotate, eager))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (apply_rotary, "buffer"),
        (apply_rotary, "result"),
        (rotary.apply_rotary_emb, "buffer"),
        (apply_rotary, "part"),
        (rotary.apply_rotary_emb, "view"),
        (rotary.apply_rotary_emb, "part"),
        (rotary.apply_rotary_emb_qkv_, "result"),
    ],
)
def test_autograd_hears_of_a_rotation_in_place(backend, angles, function, kind):
    x, weight = noise(backend, 2, 9, 3), noise(backend)
    x = {"buffer": x.detach(), "result": x.clone(), "view": x.clone()[:1], "part": x.clone().split(1)[0]}[kind]
    loss = (x * weight).sum()
    options = {"num_heads_q": 1} if function is rotary.apply_rotary_emb_qkv_ else {"inplace": True}
    function(x, angles.cos(), angles.sin(), **options)
    with pytest.raises(RuntimeError, match="modified (by an )?inplace"):
        loss.backward()


@pytest.mark.parametrize("saved", ["part", "view", "whole"])
def test_a_value_saved_before_a_part_turned_is_found_stale(backend, angles, saved):
    qkv, weight = noise(backend, 2, 9, 3, 2).clone(), noise(backend)
    q, k, v = qkv.unbind(2)
    before = ({"part": q, "view": q[:1], "whole": qkv}[saved] * weight).sum()
    q = rotary.apply_rotary_emb(q, angles.cos(), angles.sin(), inplace=True)
    with pytest.raises(RuntimeError, match="modified (by an )?inplace"):
        (before + (q * k * v).sum()).backward()


def test_values_saved_after_parts_turned_serve_every_backward_pass(backend, angles):
    def gradients(inplace):
        q, k, v = x.clone().unbind(2)
        q, k = (rotary.apply_rotary_emb(part, angles.cos(), angles.sin(), inplace=inplace).square() for part in (q, k))
        loss = (q * k * v).sum()
        return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]

    x = noise(backend, 2, 9, 3, 2)
    torch.testing.assert_close(gradients(True), gradients(False), atol=0, rtol=0)


def test_a_gradient_that_would_skip_the_rotation_raises(backend, angles):
    qkv = noise(backend, 2, 9, 3, 2).clone()
    rotary.apply_rotary_emb_qkv_(qkv, angles.cos(), angles.sin())
    with pytest.raises(RuntimeError, match="go on with the tensor that it returns"):
        qkv.square().sum().backward()


@pytest.mark.parametrize("split", [lambda qkv: qkv.unbind(2), lambda qkv: [qkv[:, :, part] for part in range(3)]])
def test_views_of_one_tensor_turn_in_place_one_after_the_other(backend, angles, split):
    def rotate(qkv, inplace=True):
        q, k, v = split(qkv.clone())
        q, k = (rotary.apply_rotary_emb(x, angles.cos(), angles.sin(), inplace=inplace) for x in (q, k))
        return q * k * v

    assert_agree(rotate, lambda qkv: rotate(qkv, False), noise(backend, 2, 9, 3, 2))
