"""Trains a small transformer whose only sense of order is a learned table of relative positions.

    python examples/relative_positions.py [--steps N] [--lag N] [--device DEVICE]

The task is to repeat the token from `lag` places back, so attention must learn that one distance. The table is an
ordinary parameter, which a score function reads. That function is compiled on the first step, and later runs find it in
the cache. The exit status is 1 if the model has not learned the task.
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from flash_attn import flex_attention  # The only line that differs from the same program on PyTorch's kernels.

VOCABULARY, LENGTH, BATCH = 32, 128, 8
HEADS, HEAD_DIM, DISTANCES = 2, 64, 32
WIDTH = HEADS * HEAD_DIM


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.by_distance = nn.Parameter(torch.zeros(HEADS, DISTANCES))  # The last column serves all longer distances.
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def add_position(self, score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + self.by_distance[head, (query - key).clamp(0, DISTANCES - 1)]

    def forward(self, tokens: Tensor, causal: BlockMask) -> Tensor:
        qkv = self.qkv(self.embedding(tokens)).unflatten(-1, (3, HEADS, HEAD_DIM)).bfloat16()
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        out = flex_attention(q, k, v, score_mod=self.add_position, block_mask=causal)
        return self.head(out.transpose(1, 2).flatten(2).float())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lag", type=int, default=7, choices=range(1, DISTANCES - 1), metavar="N")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    lag, device = arguments.lag, arguments.device

    torch.manual_seed(0)
    model = Model().to(device)
    causal = create_block_mask(lambda batch, head, query, key: key <= query, None, None, LENGTH, LENGTH, device)
    weights = [parameter for parameter in model.parameters() if parameter is not model.by_distance]
    optimizer = torch.optim.Adam([{"params": weights, "lr": 3e-3}, {"params": [model.by_distance], "lr": 0.1}])
    for step in range(1, arguments.steps + 1):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), device=device)
        loss = F.cross_entropy(model(tokens, causal)[:, lag:].flatten(0, 1), tokens[:, :-lag].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")

    favourites = model.by_distance.argmax(1).tolist()
    print(f"each head's favourite distance: {favourites}")
    return 0 if lag in favourites and loss.item() < 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
