"""A model's KV caches, and the CUDA graphs that step through them."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# From input_ids, position_ids and the number of cached tokens to logits.
Step = Callable[[Tensor, Tensor, int], Tensor]


@dataclass
class InferenceParams:
    """What attention layers share while generating.

    Attributes:
        seqlen_offset: the tokens that are already cached. The caller advances it.
        batch_size_offset: the cache row of the batch's first sequence.
        key_value_memory_dict: each layer_idx's cache, (max_batch_size, max_seqlen, 2, heads_k, size).
        lengths_per_sample: int32 (batch,). Once seqlen_offset is positive, it replaces that number for each sequence.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def allocate_inference_cache(
    max_batch_size: int,
    max_seqlen: int,
    nheads: int,
    headdim: int,
    layers: int | Iterable[int],
    device: torch.device | str,
    dtype: torch.dtype = torch.float16,
) -> dict[int, Tensor]:
    """A key_value_memory_dict, for a number of layers or for their indices."""
    shape = max_batch_size, max_seqlen, 2, nheads, headdim
    indices = range(layers) if isinstance(layers, int) else layers
    return {index: torch.empty(shape, device=device, dtype=dtype) for index in indices}


@dataclass
class DecodingCGCache:
    """The captured steps, by (batch, tokens per step), and the caches whose addresses they hold."""

    max_batch_size: int = 0
    max_seqlen: int = 0
    callables: dict[tuple[int, int], Step] = field(default_factory=dict)
    inference_params: Any = None
    run: Any = None
    device: torch.device | None = None
    dtype: torch.dtype | None = None
    mempool: Any = None
    fingerprint: Any = None


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _capture(forward: Callable[[], Tensor], device: torch.device, mempool: Any, warmups: int) -> tuple[Any, Tensor]:
    graph, stream, dtype = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), _autocast_dtype(device)
    gc.collect()  # Collecting a dead model's graph during the capture would break it.
    # Autocast frees its cached weights when it ends, so the graph has to make its own.
    with torch.cuda.device(device), torch.autocast("cuda", dtype, dtype is not None, cache_enabled=False):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(warmups):
                forward()
        with torch.cuda.graph(graph, mempool):  # This waits for the device, and so for the warm-up.
            return graph, forward()


def capture_graph(
    model: Any,
    inference_params: InferenceParams,
    batch_size: int,
    max_seqlen: int,
    decoding_seqlen: int = 1,
    mempool: Any = None,
    n_warmups: int = 2,
) -> Step:
    """A step of `decoding_seqlen` tokens that replays a CUDA graph, or on the CPU calls the model.

    Warming up overwrites the last positions of the caches, so capture before generating.
    """
    lengths = inference_params.lengths_per_sample
    if lengths is None:
        raise RuntimeError("inference_params.lengths_per_sample is None; a graph reads the caches' lengths from it")
    if not 0 < decoding_seqlen < max_seqlen:
        raise RuntimeError(f"decoding_seqlen is {decoding_seqlen}; it must be from 1 to {max_seqlen - 1}")
    tokens, positions = lengths.new_zeros((2, batch_size, decoding_seqlen), dtype=torch.int64)

    def forward() -> Tensor:
        options = {"position_ids": positions, "inference_params": inference_params, "num_last_tokens": decoding_seqlen}
        return model(tokens, **options).logits

    graph = None
    if lengths.is_cuda:
        offset, inference_params.seqlen_offset = inference_params.seqlen_offset, max_seqlen - decoding_seqlen
        lengths.fill_(inference_params.seqlen_offset)
        try:
            graph, logits = _capture(forward, lengths.device, mempool, n_warmups)
        finally:
            inference_params.seqlen_offset = offset
        # A later call may replace rotary tables and the like, while the graph still reads the old ones.
        held = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
        graph.tensors = [*held, *model.buffers()]

    def step(input_ids: Tensor, position_ids: Tensor, seqlen: int) -> Tensor:
        lengths.fill_(seqlen)
        tokens.copy_(input_ids)
        positions.copy_(position_ids)
        if graph is None:
            return forward()
        graph.replay()
        return logits.clone()

    return step


def _allocate(model: Any, batch: int, length: int, ranks: int, device: torch.device, dtype: torch.dtype) -> Any:
    if hasattr(model, "allocate_inference_cache"):
        return model.allocate_inference_cache(batch, length, dtype)
    config = model.config
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return allocate_inference_cache(batch, length, heads // ranks, size, config.num_hidden_layers, device, dtype)


@torch.inference_mode()
def update_graph_cache(
    model: Any,
    cache: DecodingCGCache | None,
    batch_size: int,
    seqlen_og: int,
    max_seqlen: int,
    decoding_seqlens: Iterable[int] = (1,),
    tensor_parallel: int = 1,
    dtype: torch.dtype | None = None,
    n_warmups: int = 2,
) -> DecodingCGCache:
    """Returns `cache`, or a new one for None, with a step for each of decoding_seqlens that can follow a prompt.

    It starts afresh if the caches are too small, or if the model's parameters have moved or its mode has changed.
    """
    cache = cache or DecodingCGCache()
    weight = next(model.parameters())
    device, autocast = weight.device, _autocast_dtype(weight.device)
    dtype = dtype or autocast or weight.dtype
    fingerprint = device, dtype, autocast, model.training, [each.data_ptr() for each in model.parameters()]
    if fingerprint != cache.fingerprint or batch_size > cache.max_batch_size or max_seqlen > cache.max_seqlen:
        cache.callables.clear()
        cache.inference_params = cache.fingerprint = None  # Frees the old caches before the new ones are made.
        layers = _allocate(model, batch_size, max_seqlen, tensor_parallel, device, dtype)
        lengths = torch.full((batch_size,), seqlen_og, dtype=torch.int32, device=device)
        cache.inference_params = InferenceParams(max_seqlen, batch_size, 0, 0, layers, lengths)
        cache.max_batch_size, cache.max_seqlen, cache.device, cache.dtype = batch_size, max_seqlen, device, dtype
        cache.mempool = torch.cuda.graph_pool_handle() if weight.is_cuda else None
        cache.fingerprint = fingerprint

    # A graph must serve every later call that fits the caches, however short this one is.
    state, steps = cache.inference_params, cache.callables
    state.reset(cache.max_seqlen, cache.max_batch_size)
    for count in decoding_seqlens:
        if (batch_size, count) not in steps and count < cache.max_seqlen:
            shape = batch_size, cache.max_seqlen, count
            steps[batch_size, count] = capture_graph(model, state, *shape, cache.mempool, n_warmups)
    cache.run = lambda input_ids, position_ids, seqlen: steps[input_ids.shape[:2]](input_ids, position_ids, seqlen)
    return cache
