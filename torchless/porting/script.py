"""Running a user's script inside a tool's own process."""

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def run_script(command: list[str]) -> int:
    """Run `script.py ARGS` as `python` would, and return its exit status."""
    path, main = os.path.abspath(command[0]), ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path), __builtins__=builtins)
    sys.argv, sys.modules["__main__"] = list(command), main
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own_frames), own_frames)
        return 1
    return 0
