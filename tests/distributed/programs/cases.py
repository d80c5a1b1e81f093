"""What the programs in this folder share. Each of their cases checks itself against the same work in one process.

They run on PyTorch too, which is how `make check-ranks` confirms them. `cuda` is used where every rank has one.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

DEVICE = "cuda" if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "cpu"
IS_PYTORCH = "torchless" not in sys.modules
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
_cases = []


def case(function):
    _cases.append(function)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.LayerNorm(13), nn.Linear(13, 3)).to(DEVICE)


def run_cases():
    """Those that are named after the program's other arguments, or all."""
    if DEVICE == "cuda":
        torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group("gloo")
    named = [function for function in _cases if function.__name__ in sys.argv]
    for function in named or _cases:
        function()
    dist.barrier()
    print(f"passed {len(named or _cases)} cases")
    dist.destroy_process_group()
