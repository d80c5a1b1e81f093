"""A kernel cache of a block's own, and the name of the GPU."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from torchless.engine.runtime import cache

GPU_TYPES = ["cuda"]


def get_gpu_type() -> str:
    return "cuda"


@contextlib.contextmanager
def fresh_cache(
    cache_entries: dict[str, Any] | None = None, dir: str | None = None, delete: bool = True
) -> Iterator[None]:
    """Kernels that are loaded already stay so. `cache_entries` gets the size of each file that the block wrote."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=dir)) if delete else tempfile.mkdtemp(dir=dir)
        outer, os.environ["TORCHLESS_CACHE"] = os.environ.get("TORCHLESS_CACHE"), folder
        try:
            yield
            if cache_entries is not None:
                cache_entries.update({path.name: status.st_size for path, status in cache.entries()})
        finally:
            del os.environ["TORCHLESS_CACHE"]
            os.environ.update({} if outer is None else {"TORCHLESS_CACHE": outer})


fresh_inductor_cache = fresh_cache
