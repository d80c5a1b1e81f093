"""Takes a replay from the numbers among its arguments to those derived from them, and to the tensors that hold them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torchless.capture.dataflow.shadows import Items, Varying, known
from torchless.core.forms import registry
from torchless.core.lazy import fusion
from torchless.core.tensor import Tensor
from torchless.core.tensor.storage import Storage

Filler = Callable[[list[Any]], Any]
"""From a call's numbers, it gives one of them or a nested list."""

_ERRORS = (ArithmeticError, ValueError, TypeError, RuntimeError, MemoryError)


class Numbers:
    """`present` and the tensors belong to the replay that is running."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.present = list(arguments)
        self._derived: list[tuple[Callable[..., Any], Filler, type, Any]] = []  # with a test's outcome, or None
        self._makers: list[tuple[Callable[[Any], Tensor], Filler]] = []
        self._storages: list[Storage] = []

    def add(self, function: Callable[..., Any], operands: Sequence[Any], value: Any, is_test: bool = False) -> int:
        """`value` is the function's result in this call, which for a test replays must repeat. Returns its index."""
        self._derived.append((function, _filler(Items(operands)), type(value), value if is_test else None))
        self.present.append(value)
        return len(self.present) - 1

    def add_tensor(self, make: Callable[[Any], Tensor], data: Any) -> tuple[Tensor, Callable[[], Storage]]:
        """Returns `make(data)`, and the function that gives its storage in a replay."""
        fill = _filler(data)
        tensor = _stored(make(fill(self.present)))
        self._makers.append((make, fill))
        return tensor, functools.partial(self._storages.__getitem__, len(self._makers) - 1)

    def of_call(self, arguments: Sequence[Any]) -> list[Any] | None:
        """None if its Python would take another branch, or meet an error or a number of another type."""
        numbers = list(arguments)
        try:
            for function, operands, kind, outcome in self._derived:
                numbers.append(value := function(*operands(numbers)))
                if type(value) is not kind or (outcome is not None and value != outcome):
                    return None
        except _ERRORS:
            return None
        return numbers

    def prepare(self, numbers: list[Any]) -> bool:
        """Returns False if an op would reject one."""
        self.present = numbers
        if self._makers:
            try:
                with registry.unintercepted():
                    self._storages[:] = [_stored(make(fill(numbers)))._storage for make, fill in self._makers]
            except _ERRORS:
                return False
        return True


def _filler(shadow: Any) -> Filler:
    if type(shadow) is Items:
        parts = list(map(_filler, shadow))
        return lambda numbers: [part(numbers) for part in parts]
    if type(shadow) is Varying and not shadow.is_read:
        return operator.itemgetter(shadow.place)
    value = known(shadow)
    return lambda numbers: value


def _stored(tensor: Tensor) -> Tensor:
    fusion.materialise(tensor._storage)
    return tensor
