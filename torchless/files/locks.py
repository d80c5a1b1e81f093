"""Lock files, which exclude other threads and processes, and which a crash releases."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

_owners: dict[Path, tuple[int, int]] = {}  # the process and thread that took each


def _flock(descriptor: int, operation: str, waits: bool = True) -> bool:
    """False where the system or the file system has no such locks, or if `waits` is False and it is taken."""
    try:
        import fcntl

        fcntl.flock(descriptor, getattr(fcntl, operation) | (0 if waits else fcntl.LOCK_NB))
    except (ImportError, OSError):
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock. Its file exists only while it is held."""
    if _owners.get(path) == (owner := (os.getpid(), threading.get_ident())):  # a signal's handler saves too
        yield
        return
    while True:
        with open(path, "ab") as file:
            is_locked = _flock(file.fileno(), "LOCK_EX")
            if is_locked and not _is_at(file.fileno(), path):  # its last holder removed it while we waited
                continue
            try:
                _owners[path] = owner
                yield
            finally:
                _owners.pop(path, None)
                if not is_locked:
                    file.close()  # Windows removes no open file
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    path.unlink()
                if is_locked:
                    _flock(file.fileno(), "LOCK_UN")  # closing would leave it to a child that was forked meanwhile
            return


def clear_abandoned(path: Path) -> bool:
    """Remove a lock's file if its holder has died. Returns whether the lock is known to be free."""
    try:
        with open(path, "r+b") as file:
            if is_free := _flock(file.fileno(), "LOCK_EX", waits=False):
                path.unlink()
            return is_free
    except FileNotFoundError:
        return True
    except PermissionError:  # another user's
        return False
