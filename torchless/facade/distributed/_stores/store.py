"""PyTorch's interface to a store, and the stores that need no file or network."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from torch.distributed._errors import DistStoreError
from torch.distributed._stores.table import Table

DEFAULT_TIMEOUT = timedelta(seconds=300)
_FOREVER = 1e9  # seconds, for PyTorch's timeout of zero


def _encoded(value: str | bytes) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError(f"A store's keys and values are str or bytes, not {type(value).__name__}")
    return value.encode() if isinstance(value, str) else value


class Store:
    """A subclass gives `_ask`, or, as PyTorch lets it, the public methods."""

    _timeout = DEFAULT_TIMEOUT

    def _ask(self, request: list[bytes]) -> list[bytes]:
        raise NotImplementedError(f"{type(self).__name__} does not implement this method of Store")

    def _request(self, *parts: str | bytes) -> list[bytes]:
        return self._ask([_encoded(part) for part in parts])

    def _awaited(self, kind: str, keys: Sequence[str], timeout: timedelta | None = None) -> list[bytes]:
        seconds = (self.timeout if timeout is None else timeout).total_seconds() or _FOREVER
        if not (answer := self._request(kind, str(seconds), *keys)):
            raise DistStoreError(f"Timed out after {seconds:g} seconds, waiting for the keys {list(keys)} of a store")
        return answer[1:]

    @property
    def timeout(self) -> timedelta:
        return self._timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def set(self, key: str, value: str | bytes) -> None:
        self._request("set", key, value)

    def append(self, key: str, value: str | bytes) -> None:
        self._request("append", key, value)

    def add(self, key: str, value: int) -> int:
        return int(self._request("add", key, f"{value:d}")[0])

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return self._request("compare_set", key, expected_value, desired_value)[0]

    def get(self, key: str) -> bytes:
        return self._awaited("get", [key])[0]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._awaited("check", keys, timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._request("check", "0", *keys))

    def delete_key(self, key: str) -> bool:
        return bool(self._request("delete", key))

    def list_keys(self) -> list[str]:
        return [key.decode() for key in self._request("keys")]

    def num_keys(self) -> int:
        return len(self.list_keys())

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        for key, value in list(zip(keys, values, strict=True)):
            self.set(key, value)

    def has_extended_api(self) -> bool:
        return True


class HashStore(Store):
    """For the threads of one process."""

    def __init__(self) -> None:
        self._table = Table()

    def _ask(self, request: list[bytes]) -> list[bytes]:
        return self._table.answer(request)


class PrefixStore(Store):
    """The keys of another store that start with `prefix/`."""

    def __init__(self, prefix: str, store: Store) -> None:
        self._prefix, self.underlying_store = f"{prefix}/", store

    @property
    def timeout(self) -> timedelta:
        return self.underlying_store.timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self.underlying_store.set_timeout(timeout)

    def set(self, key: str, value: str | bytes) -> None:
        self.underlying_store.set(self._prefix + key, value)

    def append(self, key: str, value: str | bytes) -> None:
        self.underlying_store.append(self._prefix + key, value)

    def add(self, key: str, value: int) -> int:
        return self.underlying_store.add(self._prefix + key, value)

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return self.underlying_store.compare_set(self._prefix + key, expected_value, desired_value)

    def get(self, key: str) -> bytes:
        return self.underlying_store.get(self._prefix + key)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self.underlying_store.wait([self._prefix + key for key in keys], self.timeout if timeout is None else timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return self.underlying_store.check([self._prefix + key for key in keys])

    def delete_key(self, key: str) -> bool:
        return self.underlying_store.delete_key(self._prefix + key)

    def list_keys(self) -> list[str]:
        keys = self.underlying_store.list_keys()
        return [key.removeprefix(self._prefix) for key in keys if key.startswith(self._prefix)]

    def num_keys(self) -> int:
        return self.underlying_store.num_keys()
