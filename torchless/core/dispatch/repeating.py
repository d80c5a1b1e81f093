"""Where `capture.eager` is offered a backward pass that may have come before."""

from collections.abc import Callable
from typing import Any

replay_pass: Callable[[Any, Any], bool] = lambda running, roots: False  # noqa: E731
"""The facade sets it. It takes a `backward.Pass` and its roots, and returns whether it has done all of the work."""
