"""Sampling, and generation against one pass of the model over the finished text."""

import copy

import pytest
import torch

from flash_attn.utils import generation
from flash_attn.utils.generation import decode, decode_speculative, sample, sample_speculative
from tests.modules.common import VOCABULARY, LanguageModel

pytestmark = pytest.mark.native
ATTENTION = {
    "rotary": {"rotary_emb_dim": 32, "num_heads_kv": 1},
    "xpos": {"rotary_emb_dim": 32, "rotary_emb_scale_base": 64, "rotary_emb_interleaved": True},
    "alibi_window": {"use_alibi": True, "window_size": (5, 0)},
    "pytorch": {"use_flash_attn": False, "rotary_emb_dim": 32},
}


def build(backend, **options):
    if backend.is_gpu:
        backend.require(dtype=torch.float16, head_dim=64)
    return LanguageModel(**options).eval().to(backend.device, torch.float16 if backend.is_gpu else torch.float32)


def prompts(backend, batch=2, length=6):
    return torch.randint(VOCABULARY, (batch, length), device=backend.device)


def assert_greedy(model, prompt, output, length):
    scores = torch.stack(output.scores, 1) if isinstance(output.scores, tuple) else output.scores
    assert output.sequences.shape == (len(prompt), length)
    assert torch.equal(output.sequences, torch.cat((prompt, scores.argmax(-1)), 1))
    with torch.no_grad():
        expected = model(output.sequences.clone()).logits[:, prompt.shape[1] - 1 : -1]
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-4 if scores.dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("cg", [False, True])
@pytest.mark.parametrize("attention", ATTENTION)
def test_greedy_decoding_while_batches_and_lengths_grow_and_shrink(backend, attention, cg):
    model = build(backend, **ATTENTION[attention])
    for batch, length in ((2, 12), (3, 20), (1, 9), (1, 20)):
        prompt = prompts(backend, batch)
        assert_greedy(model, prompt, decode(prompt, model, length, cg=cg), length)


@pytest.mark.gpu
def test_a_graph_replaces_the_calls_of_the_model(backend):
    model, prompt = build(backend, rotary_emb_dim=32), prompts(backend)
    first = model.generate(prompt, 20, cg=True)
    model(prompts(backend, 1, 60))  # Replaces the rotary tables.
    garbage = [torch.full((20, 16), torch.nan, dtype=torch.float16, device="cuda") for _ in range(200)]
    model.calls = 0
    assert torch.equal(model.generate(prompt, 20, cg=True), first) and model.calls == 1
    del garbage


def test_graphs_follow_new_parameters_and_autocast(backend):
    model, prompt = build(backend), prompts(backend)
    model.generate(prompt, 12, cg=True)
    model.load_state_dict(build(backend).state_dict(), assign=True)
    assert_greedy(model, prompt, decode(prompt, model, 12, cg=True), 12)
    model.float()
    for _ in range(2):
        with torch.autocast(backend.device, torch.float16):
            assert_greedy(model, prompt, decode(prompt, model, 12, cg=True), 12)


def test_teachers_stop_tokens_and_padded_vocabularies(backend, capsys):
    model, prompt = build(backend), prompts(backend)
    teacher = torch.cat((prompt, prompt.new_tensor([[7, 1, 7, 2], [3, 7, 7, 2]])), 1)
    assert torch.equal(model.generate(prompt, 20, teacher_outputs=teacher, eos_token_id=7), teacher[:, :9])
    assert torch.equal(model.generate(prompt, 12, teacher_outputs=teacher)[:, :10], teacher)
    assert torch.equal(model.generate(prompt, 6), prompt)
    output = model.generate(prompt, 20, 0, return_dict_in_generate=True, vocab_size=3, enable_timing=True)
    assert output["sequences"][:, 6:].unique().tolist() == [0, 1, 2] and output.scores is None
    assert "decoding time" in capsys.readouterr().out


@pytest.mark.parametrize("cg", [False, True])
@pytest.mark.parametrize("draft_is_right", [False, True])
def test_greedy_speculation_is_greedy_decoding(backend, draft_is_right, cg):
    model, prompt = build(backend, rotary_emb_dim=32), prompts(backend)
    draft = copy.deepcopy(model) if draft_is_right else build(backend, layers=1)
    for length in (7, 8, 23):
        assert_greedy(model, prompt, decode_speculative(prompt, model, draft, length, cg=cg), length)


def test_speculation_saves_calls_and_stops_at_the_stop_token(capsys):
    model, prompt = LanguageModel().eval(), torch.randint(VOCABULARY, (1, 6))
    draft = copy.deepcopy(model)
    whole = decode_speculative(prompt, model, draft, 22, enable_timing=True, debug=True).sequences
    assert "Number of calls to main model: 4\nAcceptance rate: 100.00%" in capsys.readouterr().out
    stop = whole[0, 11].item()
    expected = model.generate(prompt, 22, eos_token_id=stop)
    assert torch.equal(decode_speculative(prompt, model, draft, 22, eos_token_id=stop).sequences, expected)


PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])
SAMPLING = {
    (1, 0.0, 0.0): [0, 1, 0, 0, 0],
    (0, 0.0, 1.0): PROBABILITIES.tolist(),
    (3, 0.0, 1.0): [0, 0.4, 0, 0.25, 0.2],
    (0, 0.6, 1.0): [0, 0.4, 0, 0.25, 0],
    (3, 0.45, 1.0): [0, 1, 0, 0, 0],
    (99, 1.0, 0.5): PROBABILITIES.square().tolist(),
}


def assert_distributed(tokens, weights):
    expected = torch.tensor(weights) / sum(weights)
    found = tokens.bincount(minlength=5) / len(tokens)
    assert torch.equal(found == 0, expected == 0) and (found - expected).abs().max() < 0.02


@pytest.mark.parametrize("options", SAMPLING, ids=str)
def test_sampling_draws_from_the_filtered_distribution_with_or_without_a_draft(options):
    logits = PROBABILITIES.log().repeat(20000, 3, 1)
    assert_distributed(sample(logits[:, 0], *options), SAMPLING[options])
    logits_draft = torch.tensor([0.3, 0.35, 0.2, 0.1, 0.05]).log().repeat(20000, 2, 1)
    drafted = sample(logits_draft.flatten(0, 1), *options).view(-1, 2)
    tokens, counts = sample_speculative(logits, logits_draft, drafted, *options)
    for position in range(2):
        assert_distributed(tokens[counts > position, position], SAMPLING[options])
    assert torch.equal(logits[0, 0], PROBABILITIES.log())


def test_the_filters_work_in_place():
    by_rank, by_mass = PROBABILITIES.log().repeat(2, 1, 1)
    generation.modify_logits_for_top_k_filtering(by_rank, 2)
    generation.modify_logits_for_top_p_filtering(by_mass, 0.7)
    assert [x[0].isfinite().tolist() for x in (by_rank, by_mass)] == [[0, 1, 0, 1, 0], [0, 1, 0, 1, 1]]
