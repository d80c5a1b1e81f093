"""What this build is, for bug reports."""

import torch


def show() -> str:
    return f"torchless, which serves PyTorch {torch.__version__} from tinygrad\n"


def parallel_info() -> str:
    return f"Threads: {torch.get_num_threads()}, in torchless's own pool\n"
