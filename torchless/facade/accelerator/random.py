"""The states of the GPUs' default generators. accelerate prefers this module to `torch.cuda` once it exists."""

from torch.cuda.random import _generator, get_rng_state, get_rng_state_all

__all__ = ["get_rng_state", "get_rng_state_all", "initial_seed"]


def initial_seed(device: object = None, /) -> int:
    return _generator(device).initial_seed()
