"""For the scripts that run under torchrun."""

import os
import sys

import torch.distributed as dist


def leave():
    """Ends a rank that has passed, without finalising Python.

    Gloo's threads live on while anything refers to the group, as device meshes do. One that frees a tensor while Python
    is finalised aborts the process.
    """
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)
