"""Token embeddings plus learned position embeddings, which max_position_embeddings=0 leaves out.

input_ids are (batch, length). position_ids default to 0, 1, 2 and so on.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from flash_attn.ops._linear import Device
from flash_attn.utils.distributed import _sum_partials


def _positions(input_ids: Tensor, position_ids: Tensor | None, limit: int) -> Tensor:
    if position_ids is not None:
        return position_ids
    if input_ids.dim() != 2 or input_ids.shape[1] > limit:
        raise RuntimeError(
            f"input_ids has shape {tuple(input_ids.shape)}; it must be (batch, length), with a length of at most "
            f"max_position_embeddings, {limit}"
        )
    return torch.arange(input_ids.shape[1], device=input_ids.device)


class GPT2Embeddings(nn.Module):
    """With word_embed_proj_dim, as in OPT-350m, tokens are embedded at that width and then projected to embed_dim."""

    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        padding_idx: int | None = None,
        word_embed_proj_dim: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        table = partial(nn.Embedding, device=device, dtype=dtype)
        self.max_position_embeddings = max_position_embeddings
        self.word_embeddings = table(vocab_size, word_embed_proj_dim or embed_dim, padding_idx)
        self.project_in = (
            nn.Linear(word_embed_proj_dim, embed_dim, False, device, dtype) if word_embed_proj_dim else None
        )
        if max_position_embeddings > 0:
            self.position_embeddings = table(max_position_embeddings, embed_dim)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        out = self.word_embeddings(input_ids)
        out = out if self.project_in is None else self.project_in(out)
        if self.max_position_embeddings <= 0:
            return out
        return out + self.position_embeddings(_positions(input_ids, position_ids, self.max_position_embeddings))


class BertEmbeddings(GPT2Embeddings):
    """Also adds an embedding of each token's type, by default type 0, unless type_vocab_size is 0."""

    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        type_vocab_size: int,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(embed_dim, vocab_size, max_position_embeddings, padding_idx, None, device, dtype)
        self.type_vocab_size = type_vocab_size
        if type_vocab_size > 0:
            self.token_type_embeddings = nn.Embedding(type_vocab_size, embed_dim, device=device, dtype=dtype)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        out = super().forward(input_ids, position_ids)
        if self.type_vocab_size <= 0:
            return out
        return out + self.token_type_embeddings(input_ids.new_zeros(1) if token_type_ids is None else token_type_ids)


def _rank_and_size(process_group: Any) -> tuple[int, int]:
    return (0, 1) if process_group is None else (dist.get_rank(process_group), dist.get_world_size(process_group))


def _even_share(name: str, total: int, process_group: Any) -> int:
    _, ranks = _rank_and_size(process_group)
    if total % ranks:
        raise ValueError(f"{name} is {total}; it must be a multiple of the number of ranks, {ranks}")
    return total // ranks


class VocabParallelEmbedding(nn.Embedding):
    """Holds this rank's run of the vocabulary. Other tokens give zeros, so the sum over ranks is the embedding."""

    def __init__(
        self, num_embeddings: int, *args: Any, process_group: Any = None, padding_idx: int | None = None, **kwargs: Any
    ) -> None:
        share = _even_share("num_embeddings", num_embeddings, process_group)
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise RuntimeError(f"padding_idx is {padding_idx}, but num_embeddings is {num_embeddings}")
            owner, row = divmod(padding_idx % num_embeddings, share)
            padding_idx = row if owner == _rank_and_size(process_group)[0] else None
        super().__init__(share, *args, padding_idx=padding_idx, **kwargs)  # type: ignore[misc]
        self.process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        rank, ranks = _rank_and_size(self.process_group)
        if ranks == 1:
            return super().forward(input)
        owners = input // self.num_embeddings
        elsewhere = (owners != rank) & (owners >= 0) & (owners < ranks)  # A token that no rank owns fails its lookup.
        rows = (input - rank * self.num_embeddings).masked_fill(elsewhere, 0)
        return super().forward(rows).masked_fill(elsewhere[..., None], 0)


class ColumnParallelEmbedding(nn.Embedding):
    """Holds this rank's run of the features."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *args: Any, process_group: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(num_embeddings, _even_share("embedding_dim", embedding_dim, process_group), *args, **kwargs)
        self.process_group = process_group


class ParallelGPT2Embeddings(nn.Module):
    """GPT2Embeddings, with the token table sharded by vocabulary and the position table by feature."""

    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        process_group: Any,
        padding_idx: int | None = None,
        sequence_parallel: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.process_group, self.sequence_parallel = process_group, sequence_parallel
        self.max_position_embeddings = max_position_embeddings
        placement = {"process_group": process_group, "device": device, "dtype": dtype}
        self.word_embeddings = VocabParallelEmbedding(vocab_size, embed_dim, padding_idx=padding_idx, **placement)
        if max_position_embeddings > 0:
            self.position_embeddings = ColumnParallelEmbedding(max_position_embeddings, embed_dim, **placement)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, combine_batch_seqlen_dim: bool = False
    ) -> Tensor:
        """combine_batch_seqlen_dim gives (tokens, embed_dim), so that sequence parallelism can split a small batch."""
        rank, ranks = _rank_and_size(self.process_group)
        out = self.word_embeddings(input_ids)
        if self.max_position_embeddings > 0:
            share = self.position_embeddings(_positions(input_ids, position_ids, self.max_position_embeddings))
            out = out + F.pad(share, (rank * share.shape[-1], (ranks - 1 - rank) * share.shape[-1]))
        out = out.flatten(0, 1) if combine_batch_seqlen_dim else out
        return out if ranks == 1 else _sum_partials(out, self.process_group, self.sequence_parallel)
