"""Times the ops whose cost could grow faster than n log n, at 15,000 and 150,000 items.

    torchless run benchmarks/scaling.py [--device cuda]

It runs on real PyTorch too. The exit status is 1 if ten times the items cost any op over 30 times as much.
"""

import argparse
import time
from collections.abc import Callable

import torch

SIZES = (15_000, 150_000)
MOST_GROWTH = 30  # n log n gives 12, and leaving the CPU's caches some more; quadratic gives 100


def workloads(count: int, device: str) -> dict[str, Callable[[], torch.Tensor]]:
    values, index = torch.rand(count).to(device), torch.randint(count, (count,)).to(device)
    # With wider rows only the larger table would outgrow the CPU's caches, and that is all the ratio would show.
    table, mask = torch.randn(count, 8).to(device), values > 0.5
    parts, learned = values.split(250), table.clone().requires_grad_()
    return {
        "gather": lambda: values.gather(0, index),
        "scatter": lambda: values.scatter(0, index, values),
        "scatter_add": lambda: values.scatter_add(0, index, values),
        "index_put": lambda: values.index_put((index,), values, accumulate=True),
        "embedding": lambda: torch.nn.functional.embedding(index, table),
        "embedding gradient": lambda: torch.autograd.grad(
            torch.nn.functional.embedding(index, learned), learned, table
        )[0],
        "cat": lambda: torch.cat(parts),
        "sort": lambda: values.sort().values,
        "topk": lambda: values.topk(50).values,
        "nonzero": mask.nonzero,
        "multinomial": lambda: values.multinomial(count // 10, replacement=True),
    }


def milliseconds(workload: Callable[[], torch.Tensor]) -> float:
    """The best of several runs, so not the one that compiles."""
    times = []
    for _ in range(8):
        began = time.perf_counter()
        workload().flatten()[-1].item()
        times.append(time.perf_counter() - began)
    return min(times) * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    few, many = ({name: milliseconds(run) for name, run in workloads(size, device).items()} for size in SIZES)
    print(f"| Op | {SIZES[0]:,} items, ms | {SIZES[1]:,} items, ms | Growth |\n|---|---|---|---|")
    for name in few:
        print(f"| {name} | {few[name]:.3f} | {many[name]:.3f} | {many[name] / few[name]:.1f} |")
    return any(many[name] > MOST_GROWTH * few[name] for name in few)


if __name__ == "__main__":
    raise SystemExit(main())
