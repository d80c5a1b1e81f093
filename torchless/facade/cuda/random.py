"""Seeds and states of the GPUs' default generators. Without a GPU, seeding does nothing."""

from collections.abc import Iterable
from typing import Any

from torch import Generator, Tensor, _gpus
from torchless.core.random.generator import default_for, seed_gpus

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _generator(device: Any = None) -> Generator:
    return default_for(_gpus.resolve(device))


def get_rng_state(device: Any = "cuda") -> Tensor:
    return _generator(device).get_state()


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(_gpus.device_count())]


def set_rng_state(new_state: Tensor, device: Any = "cuda") -> None:
    if _gpus.is_available():
        _generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    if _gpus.is_available():
        _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    seed_gpus(seed)


def seed() -> None:
    if _gpus.is_available():
        _generator().seed()


def seed_all() -> None:
    seed_gpus()


def initial_seed() -> int:
    return _generator().initial_seed()
