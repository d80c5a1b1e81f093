"""Weak tables whose keys are compared by identity, since `==` on tensors gives no truth value."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any


class WeakIdKeyDictionary(MutableMapping[Any, Any]):
    def __init__(self, dict: Any = None) -> None:
        self._items: Any = {}
        self.update(dict or ())

    def __getitem__(self, key: Any) -> Any:
        return self._items[id(key)][1]

    def __setitem__(self, key: Any, value: Any) -> None:
        owner, place = weakref.ref(self), id(key)

        def forget(_: object) -> None:
            if (table := owner()) is not None:
                table._items.pop(place, None)

        self._items[place] = weakref.ref(key, forget), value

    def __delitem__(self, key: Any) -> None:
        del self._items[id(key)]

    def __iter__(self) -> Iterator[Any]:
        return (key for reference, _ in list(self._items.values()) if (key := reference()) is not None)

    def __len__(self) -> int:
        return len(self._items)

    def copy(self) -> "WeakIdKeyDictionary":
        return WeakIdKeyDictionary(self)


WeakTensorKeyDictionary = WeakIdKeyDictionary
TensorWeakRef = weakref.ref
