"""Who has a file open or mapped. Linux tells of all the user's processes, and other Unixes of this one's handles."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# Appending means nothing to a reader, so it can mark our own readers' descriptors for every process to see.
SNAPSHOT = os.O_RDONLY | os.O_APPEND
"""The flags that open a file for a reader who wants the present bytes, and not those of a later save."""


def open_snapshot(path: str | os.PathLike[str]) -> IO[bytes]:
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | SNAPSHOT))


def _processes() -> list[str]:
    return [f"/proc/{name}" for name in os.listdir("/proc") if name.isdigit()]


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # the process has ended, or is another user's
        return []


def _flags_of_handles(path: Path) -> Iterator[int]:
    status = path.stat()
    if os.path.isdir("/proc/self/fdinfo"):
        for process in _processes():
            for number in _entries(f"{process}/fd"):
                with contextlib.suppress(OSError):
                    # By name first, since `stat` of an unrelated file may wait for a server.
                    named = os.readlink(link := f"{process}/fd/{number}")
                    if named.endswith((path.name, " (deleted)")) and os.path.samestat(os.stat(link), status):
                        yield int(Path(process, "fdinfo", number).read_text().partition("flags:")[2].split()[0], 8)
    else:
        for number in _entries("/dev/fd"):
            import fcntl

            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(int(number)), status):
                    yield fcntl.fcntl(int(number), fcntl.F_GETFL)


def is_held(path: Path) -> bool:
    """Whether a hard link or an open handle would miss a file that took this one's name."""
    mask = os.O_WRONLY | os.O_RDWR | os.O_APPEND
    return path.stat().st_nlink > 1 or any(flags & mask != SNAPSHOT for flags in _flags_of_handles(path))


def is_mapped(path: Path) -> bool:
    status = path.stat()
    for process in _processes() if os.path.exists("/proc/self/maps") else ():
        with contextlib.suppress(OSError), open(f"{process}/maps", "rb") as regions:
            for _, _, _, device, inode, *name in (line.rstrip(b"\n").split(None, 5) for line in regions):
                if int(inode) == status.st_ino:
                    major, minor = (int(number, 16) for number in device.split(b":"))
                    # Btrfs and overlays list another device here than `stat` gives.
                    if os.makedev(major, minor) == status.st_dev or (name and os.path.samefile(name[0], path)):
                        return True
    return False
