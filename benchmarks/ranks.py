"""Times an average of 100 MB over two ranks beside PyTorch's Gloo, and measures the memory that fully_shard saves.

python benchmarks/ranks.py --reference PYTHON_WITH_PYTORCH [averaging] [memory]
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time

WIDTH, LAYERS = 2048, 48  # 201 million parameters


def averaging() -> float:
    """The median time, in milliseconds."""
    import torch

    values, times = torch.ones(25_000_000), []
    for _ in range(12):
        torch.distributed.barrier()
        start = time.perf_counter()
        torch.distributed.all_reduce(values)
        if values.div_(2)[-1].item() != 1:
            raise RuntimeError("The average is wrong")
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * 1e3


def memory() -> dict[str, float]:
    """In MiB: the tensors that AdamW's training keeps, and how far the whole process grew at its peak."""
    import psutil

    import torch
    from torch.distributed.fsdp import fully_shard

    before = psutil.Process().memory_info().rss
    with torch.device("meta"):
        model = torch.nn.Sequential(*[torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)])
    for part in (*model, model) if torch.distributed.get_world_size() > 1 else ():
        fully_shard(part)
    for layer in model.to_empty(device="cpu"):
        layer.reset_parameters()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(2, WIDTH)).sum().backward()
        optimizer.step()
    kept = [each for param in model.parameters() for each in (param, param.grad, *optimizer.state[param].values())]
    tensors = sum(getattr(each, "_local_tensor", each).untyped_storage().nbytes() for each in kept)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"tensors": tensors / 2**20, "peak": (peak - before) / 2**20}


def as_rank(name: str) -> None:
    import torch

    torch.distributed.init_process_group("gloo")
    sys.stdout.write(json.dumps(globals()[name]()) + "\n")
    torch.distributed.destroy_process_group()


def on_ranks(ranks: int, name: str, python: str = sys.executable) -> list:
    variables = os.environ | {"TORCHLESS": str(int(python == sys.executable)), "TORCHLESS_DEVICE": "none"}
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    output = subprocess.check_output([python, *launch, __file__, name], env=variables, text=True)
    return list(map(json.loads, output.splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reference", required=True)
    parser.add_argument("names", nargs="*", default=["averaging", "memory"])
    args = parser.parse_args()
    for _ in range(2 * ("averaging" in args.names)):
        ours, theirs = (max(on_ranks(2, "averaging", python)) for python in (sys.executable, args.reference))
        print(f"Averaging 100 MB: {ours:.0f} ms, and {theirs:.0f} ms with PyTorch's Gloo")
    if "memory" in args.names:
        (alone,), shards = on_ranks(1, "memory"), on_ranks(4, "memory")
        for kind, whole in alone.items():
            most = max(shard[kind] for shard in shards)
            print(
                f"{kind}: {most:.0f} MiB on each of four ranks, and {whole:.0f} MiB in one process ({most / whole:.2f})"
            )


if __name__ == "__main__":
    as_rank(sys.argv[1]) if "LOCAL_RANK" in os.environ else main()
