"""Says, after a traceback, which of our errors a library caught on the way. It often dies later of another."""

import sys
import traceback
from typing import NamedTuple, TypeVar

from torch._unserved import askers, inventory

Error = TypeVar("Error", bound=BaseException)
_SHOWN = 3


class _Place(NamedTuple):
    file: str
    line: int
    was_ready: bool  # the code that asked has a way to do without


_raised: dict[str, _Place] = {}  # by message, the latest last


def noted(error: Error) -> Error:
    frame = askers.user_frame()
    _raised.pop(str(error), None)
    _raised[str(error)] = _Place(frame.f_code.co_filename, frame.f_lineno, askers.is_probing(frame))
    return error


def explain(error: BaseException) -> None:
    """For the error that ends the program, once its traceback is printed."""
    if isinstance(error, KeyboardInterrupt) or sys.stderr is None:
        return
    if isinstance(error, AttributeError) and (member := _lacking_member(error)):
        print(f"\ntorchless: PyTorch has {member} and torchless does not.", file=sys.stderr)
        return
    shown = "".join(traceback.format_exception(error))
    causes = [
        f"  {place.file}:{place.line}: {message}"
        for message, place in _raised.items()
        if not place.was_ready or f'"{place.file}"' in shown
    ]
    if causes and not any(message in shown for message in _raised):
        heading = "torchless: this may be the cause. It was raised earlier, and caught:"
        print("", heading, *causes[-_SHOWN:], sep="\n", file=sys.stderr)


def _lacking_member(error: AttributeError) -> str | None:
    """A class cannot say so in the error itself: `__getattr__` would slow every use of its instances."""
    for base in (error.obj if isinstance(error.obj, type) else type(error.obj)).__mro__:
        entry = inventory.entries(base.__module__).get(base.__name__)
        entry = entry and inventory.entries(entry.home[0]).get(entry.home[1])
        if entry and error.name in entry.details.split(",") and not hasattr(base, error.name):
            return f"{base.__module__}.{base.__name__}.{error.name}"
    return None
