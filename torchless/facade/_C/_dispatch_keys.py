"""The dispatch keys that kernels switch off around a call, so that it passes over that step."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from torchless.core.dispatch import state
from torchless.errors import UnsupportedError

DispatchKey = enum.Enum(
    "DispatchKey",
    "CPU CUDA Meta Python Autograd AutocastCPU AutocastCUDA AutocastXPU CompositeImplicitAutograd "
    "CompositeExplicitAutograd",
)


class DispatchKeySet:
    def __init__(self, *keys: DispatchKey) -> None:
        self._keys = frozenset(keys)

    def __or__(self, other: DispatchKeySet) -> DispatchKeySet:
        return DispatchKeySet(*self._keys, *other._keys)

    def has(self, key: DispatchKey) -> bool:
        return key in self._keys


@contextlib.contextmanager
def _ExcludeDispatchKeyGuard(keys: DispatchKeySet) -> Iterator[None]:
    from torch.amp.autocast_mode import autocast  # this module loads before there is a Tensor

    with contextlib.ExitStack() as stack:
        for key in keys._keys:
            if key.name.startswith("Autocast"):
                stack.enter_context(autocast(key.name.removeprefix("Autocast").lower(), enabled=False))
            elif key is DispatchKey.Python:
                stack.enter_context(state.changed(hidden=True))
            else:
                raise UnsupportedError(f"torchless can exclude only the autocast keys and Python, not {key}")
        yield
