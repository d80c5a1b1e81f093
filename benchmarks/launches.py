"""Host time for each launch on a GPU. It needs no real one:

    TORCHLESS=1 TORCHLESS_DEVICE=CL python benchmarks/launches.py

Times are this thread's own, in microseconds, so they leave out the device's work even where that is the same CPU's.
"""

import statistics
import time
from collections.abc import Callable

import torch
from torchless.engine.backends import discovery
from torchless.engine.backends.common import queueing

ROUNDS = 31
COUNT = queueing.BATCH - 1  # as many launches as can wait in a queue


def timed(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return (time.thread_time() - began) / COUNT * 1e6


def main() -> None:
    device, x = discovery.gpus()[0], torch.ones(64).cuda()
    matrix = torch.ones(64, 64).cuda()

    def repeated(op: Callable[[], object]) -> Callable[[], None]:
        def work() -> None:
            for _ in range(COUNT):
                op()

        return work

    @torch.compile(mode="reduce-overhead")
    def queued() -> tuple[float, float]:
        return timed(repeated(lambda: x + x)), timed(device.flush)

    measures = {
        "eager x + x": lambda: timed(repeated(lambda: x + x)),
        "eager linear": lambda: timed(repeated(lambda: torch.nn.functional.linear(x, matrix))),
        "compiled x + x: Python, up to the queue": lambda: queued()[0],
        "compiled x + x: replay of the queue": lambda: queued()[1],
    }
    print(f"{device.name} ({device.backend}), median of {ROUNDS} rounds of {COUNT} launches")
    for name, measure in measures.items():
        rounds = []
        for _ in range(ROUNDS):
            rounds.append(measure())
            torch.cuda.synchronize()
        print(f"{name:<42}{statistics.median(rounds):6.1f} us")


if __name__ == "__main__":
    main()
