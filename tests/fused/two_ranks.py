"""Tensor-parallel cross-entropy against float64. test_clients.py runs this under torchrun."""

import torch
import torch.distributed as dist

from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from tests.fused.common import assert_rounded_from, both_passes
from tests.fused.test_cross_entropy import EVERYTHING, PLAIN, truth
from tests.support.ranks import leave


def check(dtype, scales, precomputed=False, inplace=False, compiled=False):
    logits, labels = (torch.randn(6, 202) * 3).to(dtype), torch.tensor([0, 100, 101, 201, -100, 7])
    if scales == PLAIN:
        logits[0, 101:] = -torch.inf  # One rank has nothing in this row.

    def share(x):
        return x.chunk(2, 1)[dist.get_rank()].contiguous()

    def sharded(x):
        lse = x.float().logsumexp(1) if precomputed else None
        return cross_entropy_loss(x, labels, lse, *scales, inplace_backward=inplace, process_group=dist.group.WORLD)

    function = torch.compile(sharded, fullgraph=True, backend="aot_eager") if compiled else sharded
    (losses, gradient), douts = both_passes(lambda x: function(x)[0], [share(logits)])
    expected, _ = both_passes(lambda x: truth(x, labels, *scales)[0], [logits.double()], douts)
    assert_rounded_from(losses, expected[0])
    assert_rounded_from(gradient, share(expected[1]))
    assert_rounded_from(sharded(share(logits))[1], truth(logits.double(), labels, *scales)[1])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    check(torch.float32, PLAIN)
    check(torch.float16, (0.0, 1.0, 0.01), precomputed=True)
    check(torch.bfloat16, EVERYTHING, inplace=True)
    check(torch.float32, EVERYTHING, inplace=True, compiled=True)
    print("all agree", flush=True)
    leave()
