"""What the compiled call that a thread is in asks of the engine."""

import threading
from collections.abc import Callable
from typing import NamedTuple


class Mode(NamedTuple):
    fuses_widely: bool = False
    replays: bool = False  # launches wait in a queue, and go to the device together
    searches: bool = False  # tinygrad times variants of the kernels that it schedules


EAGER = Mode()


class _Thread(threading.local):
    mode = EAGER


thread = _Thread()
queues: list[Callable[[], None]] = []
"""For each device that queues launches, the function that submits them."""
