"""The base of the enumerations that PyTorch defines in C++."""

import enum


class NativeEnum(enum.Enum):
    """As pybind11's: a member converts to its number, without being an `int`."""

    def __index__(self) -> int:
        return int(self._value_)
