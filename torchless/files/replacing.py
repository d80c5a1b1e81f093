"""Gives a file new contents as writing in place would, but so that its path always leads to a whole file."""

import contextlib
import errno
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from torchless.files.holders import is_held, is_mapped
from torchless.files.locks import locked
from torchless.files.mapping import detach_mappings

_CHUNK = 1 << 20


def _beside(target: Path, ending: str) -> Path:
    folder = target.parent if os.access(target.parent, os.W_OK) else Path(tempfile.gettempdir())
    return folder / f".{target.name[:50]}.torchless-{ending}"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A stream whose bytes become those of `path` if nothing goes wrong."""
    target = Path(path).resolve()
    if os.path.exists(path) and not target.is_file():  # a pipe, a device, or a nameless file as /proc/self/fd/N
        with open(path, "wb") as stream:
            yield stream
        return
    if target.is_file() and not target.stat().st_size:  # as from `tempfile`: nothing to lose, so no second copy
        with locked(_beside(target, "lock")):
            if not target.stat().st_size:
                with open(target, "wb") as stream:
                    yield stream
                return
    draft = _beside(target, f"{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as stream:
            if exists := target.exists():
                with contextlib.suppress(PermissionError):  # some file systems have no modes
                    shutil.copymode(target, draft)
            yield stream
            if exists:
                stream.flush()
                os.fsync(stream.fileno())
        put_in_place(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def put_in_place(draft: Path, path: Path) -> None:
    """Renames the draft if nothing can tell that from writing in place, and otherwise copies it into the old file."""
    if not (target := path.resolve()).exists():
        shutil.move(draft, target)
        return
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with locked(_beside(target, "lock")):
        if _took_attributes(draft, target) and not is_held(target) and _renamed(draft, target):
            return
        detach_mappings(target)
        if not is_mapped(target):
            _write_through(draft, target)
        elif _renamed(draft, target):
            warnings.warn(
                f"Another process or library has {path} mapped, so it was replaced and not overwritten. Its hard "
                "links and open handles keep the old contents.",
                stacklevel=2,
            )
        else:
            raise OSError(errno.EBUSY, "The file is mapped by another process or library, and cannot be renamed", path)


def _took_attributes(draft: Path, target: Path) -> bool:
    old, new = target.stat(), draft.stat()
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
        shutil.copystat(target, draft)  # with the extended attributes, which hold access lists
        os.utime(draft)
    except OSError:
        return False
    return True


def _renamed(source: Path, target: Path) -> bool:
    """False for a file that is a mount point, or whose folder is not ours to change."""
    try:
        source.replace(target)
    except OSError as error:
        if os.name == "nt" or error.errno not in (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM):
            raise
        return False
    return True


def _write_through(draft: Path, target: Path) -> None:
    """The draft stands in at the path while the old file is overwritten under a second name, where it can have one."""
    (aside := _beside(target, "old")).unlink(missing_ok=True)
    try:
        with contextlib.suppress(OSError):
            os.link(target, aside)
        stands_in = aside.exists() and _renamed(draft, target)
        source, old = (target, aside) if stands_in else (draft, target)
        try:
            reserve(old, source.stat().st_size)  # a full disk must show before any old byte is overwritten
        except BaseException:
            old.replace(target)
            raise
        try:
            _copy(source, old)
        except (KeyboardInterrupt, SystemExit):  # half of a copy is of no use
            _copy(source, old)
            old.replace(target)
            raise
        old.replace(target)
    finally:
        aside.unlink(missing_ok=True)


def reserve(path: str | Path, size: int) -> None:
    """Grow a file to `size` with zeros that take room on the disk, or leave it as it was."""
    with open(path, "r+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        try:
            while (missing := size - file.tell()) > 0:
                file.write(bytes(min(missing, _CHUNK)))
        except BaseException:
            file.truncate(end)
            raise


def _copy(source: Path, destination: Path) -> None:
    with open(source, "rb") as reader, open(destination, "r+b") as writer:
        shutil.copyfileobj(reader, writer, _CHUNK)
        writer.truncate()
        os.fsync(writer.fileno())
