"""Generates text from a model whose attention layers keep their KV caches in an InferenceParams.

The model is called as `model(input_ids, position_ids=, inference_params=, num_last_tokens=)`. Its result's `.logits`
are those of the last num_last_tokens positions.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flash_attn.utils._decoding import DecodingCGCache as DecodingCGCache
from flash_attn.utils._decoding import InferenceParams, update_graph_cache
from flash_attn.utils._decoding import allocate_inference_cache as allocate_inference_cache
from flash_attn.utils._decoding import capture_graph as capture_graph
from flash_attn.utils._sampling import check_sampling, sample, sample_speculative
from flash_attn.utils._sampling import modify_logits_for_top_k_filtering as modify_logits_for_top_k_filtering
from flash_attn.utils._sampling import modify_logits_for_top_p_filtering as modify_logits_for_top_p_filtering


@dataclass
class DecoderOnlyOutput:
    """The prompts with their continuations, and the logits of each new token. It also takes names and indices in []."""

    sequences: Tensor
    scores: Any = None

    def __getitem__(self, key: int | str) -> Any:
        return vars(self)[key] if isinstance(key, str) else (self.sequences, self.scores)[key]


GreedySearchDecoderOnlyOutput = SampleDecoderOnlyOutput = DecoderOnlyOutput


class _Decoder:
    """A model and its caches. `graphs` lists the numbers of tokens for which a step replays a graph."""

    def __init__(
        self, model: Any, prompt: Tensor, max_length: int, vocab_size: int | None, graphs: Iterable[int], ranks: int
    ) -> None:
        self.model, self.vocab_size, self.graphs = model, vocab_size, None
        batch, length = prompt.shape
        self.state = InferenceParams(max_length, batch)
        if graphs:
            earlier = getattr(model, "_decoding_cache", None)
            self.graphs = update_graph_cache(model, earlier, batch, length, max_length, graphs, ranks)
            model._decoding_cache, self.state = self.graphs, self.graphs.inference_params
            self.state.reset(self.graphs.max_seqlen, self.graphs.max_batch_size)

    def feed(self, tokens: Tensor, last: int = 1) -> Tensor:
        """Appends tokens to the caches, and returns the logits of the last ones."""
        start, count = self.state.seqlen_offset, tokens.shape[1]
        positions = torch.arange(start, start + count, device=tokens.device).expand_as(tokens)
        if self.graphs and start:
            logits = self.graphs.run(tokens, positions, start)
        else:
            options = {"inference_params": self.state, "num_last_tokens": last}
            logits = self.model(tokens, position_ids=positions.contiguous() if start else None, **options).logits
        self.state.seqlen_offset += count
        return logits[:, -last:, : self.vocab_size]

    def catch_up(self, sequences: Tensor, last: int = 1) -> Tensor:
        return self.feed(sequences[:, self.state.seqlen_offset :], last)

    def rewind(self, length: int) -> None:
        self.state.seqlen_offset = min(self.state.seqlen_offset, length)


def _check_request(input_ids: Tensor, max_length: int, vocab_size: int | None) -> None:
    if input_ids.dim() != 2 or input_ids.numel() == 0:
        raise RuntimeError(f"input_ids has shape {tuple(input_ids.shape)}; it must be (batch, length) and not empty")
    if max_length < input_ids.shape[1]:
        raise RuntimeError(f"max_length is {max_length}, but it includes the prompt's {input_ids.shape[1]} tokens")
    if vocab_size is not None and vocab_size < 1:
        raise RuntimeError(f"vocab_size is {vocab_size}; it must be positive")


@contextlib.contextmanager
def _stopwatch(enabled: bool, device: torch.device, ranks: int) -> Iterator[None]:
    def now() -> float:
        if ranks > 1:
            dist.barrier()
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    start = now() if enabled else 0.0
    yield
    if enabled:
        print(f"Prompt processing + decoding time: {1000 * (now() - start):.0f}ms")


@torch.inference_mode()
def decode(
    input_ids: Tensor,
    model: Any,
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    temperature: float = 1.0,
    eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    tensor_parallel: int = 1,
    cg: bool = False,
    enable_timing: bool = False,
) -> DecoderOnlyOutput:
    """Continues prompts of equal length to max_length tokens in all. The scores are a tuple of (batch, vocabulary).

    Args:
        top_k, top_p, temperature: as in `sample`; the default is greedy.
        eos_token_id: stops at the step in which every sequence emits it. Checking that waits for the device.
        teacher_outputs: (batch, length), prompt included. As far as they reach, they replace the sampled tokens.
        vocab_size: ignores the logits from here on, which models add as padding.
        tensor_parallel: the number of ranks that the model is sharded over.
        cg: replays a CUDA graph for each token. The model keeps the graph and its caches in `_decoding_cache`.
        enable_timing: prints the time taken.
    """
    _check_request(input_ids, max_length, vocab_size)
    check_sampling(top_k, top_p, temperature)
    if teacher_outputs is not None and teacher_outputs.shape[:-1] != input_ids.shape[:-1]:
        raise RuntimeError(f"teacher_outputs has shape {tuple(teacher_outputs.shape)}; it must be (batch, length)")
    decoder = _Decoder(model, input_ids, max_length, vocab_size, (1,) if cg else (), tensor_parallel)
    pieces, scores = [input_ids], []
    with _stopwatch(enable_timing, input_ids.device, tensor_parallel):
        for position in range(input_ids.shape[1], max_length):
            scores.append(decoder.feed(pieces[-1])[:, 0])
            if teacher_outputs is not None and position < teacher_outputs.shape[1]:
                pieces.append(teacher_outputs[:, position, None])
            else:
                pieces.append(sample(scores[-1], top_k, top_p, temperature)[:, None])
            if eos_token_id is not None and (pieces[-1] == eos_token_id).all():
                break
    return DecoderOnlyOutput(torch.cat(pieces, 1), tuple(scores))


@torch.inference_mode()
def decode_speculative(
    input_ids: Tensor,
    model: Any,
    model_draft: Any,
    max_length: int,
    speculative_lookahead: int = 3,
    top_k: int = 1,
    top_p: float = 0.0,
    temperature: float = 1.0,
    eos_token_id: int | None = None,
    vocab_size: int | None = None,
    tensor_parallel: int = 1,
    cg: bool = False,
    enable_timing: bool = False,
    debug: bool = False,
) -> DecoderOnlyOutput:
    """`decode`, in fewer calls of the model: each call checks speculative_lookahead tokens that model_draft proposes.

    The scores are one tensor, (batch, new tokens, vocabulary). A batch advances as far as its least lucky sequence.
    `debug` prints how far the scores are from those of one pass without a cache.
    """
    _check_request(input_ids, max_length, vocab_size)
    sampling = top_k, top_p, temperature
    check_sampling(*sampling)
    if speculative_lookahead < 1:
        raise RuntimeError(f"speculative_lookahead is {speculative_lookahead}; it must be at least 1")
    if cg and model is model_draft:
        raise RuntimeError("model_draft is model; with cg=True they would share one cache")
    request = input_ids, max_length, vocab_size
    main = _Decoder(model, *request, range(1, speculative_lookahead + 2) if cg else (), tensor_parallel)
    # When all its tokens are accepted, the draft model is two behind: its own last one, and the main model's.
    draft = _Decoder(model_draft, *request, (1, 2) if cg else (), tensor_parallel)
    sequences, scores, proposed, ended = input_ids, [], 0, False
    with _stopwatch(enable_timing, input_ids.device, tensor_parallel):
        while (length := sequences.shape[1]) < max_length and not ended:
            ahead = min(speculative_lookahead, max_length - length - 1)
            guess, guess_logits = sequences, []
            for _ in range(ahead):
                guess_logits.append(draft.catch_up(guess))
                guess = torch.cat((guess, sample(guess_logits[-1][:, 0], *sampling)[:, None]), 1)
            logits = main.catch_up(guess, ahead + 1)
            logits_draft = torch.cat(guess_logits, 1) if ahead else logits[:, :0]
            tokens, counts = sample_speculative(logits, logits_draft, guess[:, length:], *sampling)
            count = int(counts.min())
            if eos_token_id is not None and True in (ends := (tokens[:, :count] == eos_token_id).all(0).tolist()):
                count, ended = ends.index(True) + 1, True
            sequences = torch.cat((sequences, tokens[:, :count]), 1)
            scores.append(logits[:, :count])
            proposed += ahead
            for decoder in (main, draft):
                decoder.rewind(length + count - 1)
    if not scores:
        return DecoderOnlyOutput(sequences, torch.empty(len(sequences), 0, vocab_size or 0, device=sequences.device))
    output = DecoderOnlyOutput(sequences, torch.cat(scores, 1))
    if enable_timing:
        print(f"Number of calls to main model: {len(scores)}")
        print(f"Acceptance rate: {(output.scores.shape[1] - len(scores)) / max(proposed, 1):.2%}")
    if debug:
        uncached = model(sequences).logits[:, input_ids.shape[1] - 1 : -1, :vocab_size]
        print(f"Largest difference from uncached scores: {(output.scores - uncached).abs().max().item()}")
    return output


class GenerationMixin:
    """Gives a model `generate`."""

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        """The key_value_memory_dict for cg=True, which a subclass provides."""
        raise NotImplementedError(f"cg=True needs {type(self).__name__} to define allocate_inference_cache")

    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        """`decode` with this model. Returns the sequences alone, unless return_dict_in_generate is set."""
        output = decode(input_ids, self, max_length, top_k, top_p, temperature, **kwargs)
        if not return_dict_in_generate:
            return output.sequences
        return output if output_scores else DecoderOnlyOutput(output.sequences)
