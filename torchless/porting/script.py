"""Running a user's script inside a tool's own process."""

import os
import runpy
import sys
import traceback


def run_script(command: list[str]) -> int:
    """Run `script.py ARGS` as `python` would, and return its exit status."""
    sys.argv = list(command)
    sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0
