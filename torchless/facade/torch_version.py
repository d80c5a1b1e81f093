"""A version string that compares as a version, so that "2.13" is later than "2.9"."""

import operator
import re
from collections.abc import Callable
from typing import Any

from torch import version

_FORM = re.compile(r"v?(\d+(?:\.\d+)*)(?:[._-]?(dev|a|b|rc|post)\d*(?:\.dev\d*)?)?(?:\+(.+))?")
_STAGES = ("dev", "a", "b", "rc", None, "post")


def _rank(value: Any) -> tuple[Any, ...] | None:
    if not (parts := _FORM.fullmatch(".".join(map(str, value)) if isinstance(value, tuple) else str(value))):
        return None
    release = [*map(int, parts[1].split(".")), 0, 0, 0][:4]
    return release, _STAGES.index(parts[2]), parts[3] or ""


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[str, Any], Any]:
    def method(self: str, other: Any) -> Any:
        mine, theirs = _rank(self), _rank(other)
        return compare(mine, theirs) if mine and theirs else getattr(str, f"__{compare.__name__}__")(self, other)

    return method


class TorchVersion(str):
    """Compares with strings, tuples of numbers and `packaging`'s versions."""

    __slots__ = ()
    __hash__ = str.__hash__
    __eq__ = _comparison(operator.eq)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


__version__ = TorchVersion(version.__version__)
