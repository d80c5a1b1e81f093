"""Shows how memory grows with the size of the input, beside PyTorch's.

    python benchmarks/memory.py --reference TORCH_PYTHON

Each figure is how far one call raises a new process's peak resident set, in MiB. Linux only.
"""

import argparse
import os
import resource
import subprocess
import sys
from collections.abc import Callable


def attention(tokens: int) -> Callable[[], object]:
    """Attention, 8 heads of 64, {size:,} tokens"""
    import torch

    query = torch.randn(1, 8, tokens, 64)
    return lambda: torch.nn.functional.scaled_dot_product_attention(query, query, query).sum().item()


def attention_backward(tokens: int) -> Callable[[], object]:
    """The same with backward, {size:,} tokens"""
    import torch

    query = torch.randn(1, 8, tokens, 64, requires_grad=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: torch.autograd.grad(attend(query, query, query).sum(), query)[0].sum().item()


def vae(side: int) -> Callable[[], object]:
    """Stable Diffusion's VAE decoder, {size} x {size} pixels"""
    from workloads import host, noise, sd15_autoencoder

    import torch

    model = sd15_autoencoder("cpu")
    return torch.no_grad()(lambda: host(model.decode(noise(0, 1, 4, side // 8, side // 8)).sample))


CASES = {attention: (1024, 10240), attention_backward: (1024, 10240), vae: (192, 608)}


def growth(name: str, size: int) -> float:
    call = globals()[name](size)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    call()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reference", required=True, help="a Python with PyTorch")
    sides = [(sys.executable, "1"), (parser.parse_args().reference, "0")]
    print("| Call | torchless, MiB | PyTorch, MiB |\n|---|--:|--:|")
    for case, sizes in CASES.items():
        for size in sizes:
            command = [__file__, "--measure", case.__name__, str(size)]
            cells = (
                subprocess.check_output([python, *command], env=os.environ | {"TORCHLESS": switch}, text=True).strip()
                for python, switch in sides
            )
            print(f"| {str(case.__doc__).format(size=size)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(f"{growth(sys.argv[2], int(sys.argv[3])):.0f}")
    else:
        main()
