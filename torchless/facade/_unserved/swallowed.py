"""Says, after a traceback, which of our errors a library caught on the way. It often dies later of another."""

import atexit
import sys
import traceback
from typing import NamedTuple, TypeVar

from torch._unserved import askers, is_ours

Error = TypeVar("Error", bound=BaseException)
_SHOWN = 3


class _Place(NamedTuple):
    file: str
    line: int
    was_ready: bool  # the code that asked has a way to do without


_raised: dict[str, _Place] = {}  # by message, the latest last


def noted(error: Error) -> Error:
    frame = askers.program_frame(sys._getframe(1))
    while frame.f_back and is_ours(frame):
        frame = askers.program_frame(frame.f_back)
    _raised.pop(str(error), None)
    _raised[str(error)] = _Place(frame.f_code.co_filename, frame.f_lineno, askers.is_probing(frame))
    return error


@atexit.register  # not `sys.excepthook`, which belongs to the program
def _explain() -> None:
    error = getattr(sys, "last_value", None)
    if error is None or isinstance(error, KeyboardInterrupt) or hasattr(sys, "ps1") or sys.stderr is None:
        return
    shown = "".join(traceback.format_exception(error))
    causes = [
        f"  {place.file}:{place.line}: {message}"
        for message, place in _raised.items()
        if message not in shown and (not place.was_ready or f'"{place.file}"' in shown)
    ]
    if causes and not any(message in shown for message in _raised):
        heading = "torchless: this may be the cause. It was raised earlier, and caught:"
        print("", heading, *causes[-_SHOWN:], sep="\n", file=sys.stderr)
