"""Which device a saved storage comes back on."""

from collections.abc import Callable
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
