"""Takes a replay from the numbers among its arguments to those derived from them, and to the tensors that hold them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torchless.capture.dataflow.shadows import Items, Varying, known
from torchless.core.forms import registry
from torchless.core.lazy import fusion
from torchless.core.tensor import Tensor
from torchless.core.tensor.storage import Storage

_ERRORS = (ArithmeticError, ValueError, TypeError, RuntimeError, MemoryError)


class Numbers:
    """`present` and the tensors belong to the replay that is running."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.present = list(arguments)
        self._derived: list[tuple[Callable[..., Any], Callable[[], Any], type]] = []
        self._makers: list[Callable[[], Tensor]] = []
        self._storages: list[Storage] = []

    def _filler(self, shadow: Any) -> Callable[[], Any]:
        """A function that gives a number, or a nested list of numbers, as it now is."""
        if type(shadow) is Items:
            parts = list(map(self._filler, shadow))
            return lambda: [part() for part in parts]
        if type(shadow) is Varying and not shadow.is_read:
            return lambda index=shadow.place: self.present[index]  # type: ignore[misc]
        return lambda value=known(shadow): value  # type: ignore[misc]

    def add(self, function: Callable[..., Any], operands: Sequence[Any], value: Any) -> int:
        """`value` is the function's result in this call. Returns its index."""
        self._derived.append((function, self._filler(Items(operands)), type(value)))
        self.present.append(value)
        return len(self.present) - 1

    def add_tensor(self, make: Callable[[Any], Tensor], data: Any) -> tuple[Tensor, Callable[[], Storage]]:
        """Returns `make(data)`, and the function that gives its storage in a replay."""
        fill = self._filler(data)
        tensor = _stored(make, fill)
        self._makers.append(functools.partial(_stored, make, fill))
        return tensor, functools.partial(self._storages.__getitem__, len(self._makers) - 1)

    def prepare(self, arguments: Sequence[Any]) -> bool:
        """Returns False if the call's Python would meet an error, or a number of another type."""
        self.present = present = list(arguments)
        try:
            for function, operands, kind in self._derived:
                present.append(function(*operands()))
                if type(present[-1]) is not kind:
                    return False
            if self._makers:
                with registry.unintercepted():
                    self._storages[:] = [make()._storage for make in self._makers]
        except _ERRORS:
            return False
        return True


def _stored(make: Callable[[Any], Tensor], fill: Callable[[], Any]) -> Tensor:
    fusion.materialise((tensor := make(fill()))._storage)
    return tensor
