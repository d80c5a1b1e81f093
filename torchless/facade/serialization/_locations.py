"""Which device a saved storage comes back on."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch.storage import TypedStorage, UntypedStorage
from torchless.core.tensor import devices

MAP_LOCATION: TypeAlias = Callable[[UntypedStorage, str], Any] | devices.device | str | dict[str, str] | None


def location_tag(storage: TypedStorage | UntypedStorage) -> str:
    return str(storage.device)


def default_restore_location(storage: UntypedStorage, location: Any) -> UntypedStorage:
    try:
        device = devices.resolve(location)
    except (AssertionError, RuntimeError) as error:
        raise RuntimeError(
            f"Attempting to deserialize object on the device {location}, which is not available here ({error}). "
            "Use torch.load with map_location='cpu' to map your storages to the CPU."
        ) from None
    return storage.to(device=device)


def restore(storage: UntypedStorage, location: str, map_location: MAP_LOCATION) -> UntypedStorage:
    if isinstance(map_location, dict):
        return default_restore_location(storage, map_location.get(location, location))
    if isinstance(map_location, str | torch.device):
        return default_restore_location(storage, map_location)
    placed = None if map_location is None else map_location(storage, location)
    return default_restore_location(storage, location) if placed is None else placed.untyped()


_current: contextvars.ContextVar[MAP_LOCATION] = contextvars.ContextVar("map_location", default=None)


@contextlib.contextmanager
def mapping(map_location: MAP_LOCATION) -> Iterator[None]:
    token = _current.set(map_location)
    try:
        yield
    finally:
        _current.reset(token)


def restored_device(saved: torch.device) -> torch.device:
    """Where the running `load` puts a tensor that has no storage of its own."""
    return restore(UntypedStorage(0), str(saved), _current.get()).device
