"""Launches as records of bytes, so that a replay can hand a device many at once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

Runner = Callable[[Sequence[bytes], int, int], int]
"""Takes records, the union of their `needs`, and the address of a flag or 0. Returns how many it has started: a device
that runs them at once stops after one that raises the flag.
"""


class Packer(NamedTuple):
    pack: Callable[..., bytes]  # takes the launch's arguments
    run: Runner
    needs: int = 0  # bits that mean something to `run`
    share: float = 0.0  # of what one call of `run` should take on, since Ctrl-C waits for it


PACKERS: weakref.WeakKeyDictionary[Callable[..., None], Packer] = weakref.WeakKeyDictionary()
"""By plan. A plan without one can only be called."""
