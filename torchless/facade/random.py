"""Seeds and states of the default generators."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torchless.core.random.generator import Generator, default_for, default_generator, seed_gpus
from torchless.core.tensor import Tensor
from torchless.core.tensor.devices import device, resolve
from torchless.engine.backends import discovery

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


def manual_seed(seed: Any) -> Generator:
    """Seed the CPU and every GPU."""
    seed_gpus(seed)
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    seed_gpus(fresh := default_generator.seed())
    return fresh


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


@contextlib.contextmanager
def fork_rng(
    devices: Iterable[Any] | None = None,
    enabled: bool = True,
    _caller: str = "fork_rng",
    _devices_kw: str = "devices",
    device_type: str | None = None,
) -> Iterator[None]:
    """Put back the state of the CPU and of `devices` (by default every GPU) at the end of the block."""
    generators = []
    if enabled and device_type != "meta":
        if devices is None:
            devices = () if device_type == "cpu" else range(len(discovery.gpus()))
        generators = [default_generator, *(default_for(resolve(device(each))) for each in devices)]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
