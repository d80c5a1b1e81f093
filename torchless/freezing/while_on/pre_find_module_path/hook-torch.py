"""Keeps out a PyTorch that is installed too."""

from typing import Any

from torchless.freezing import HERE


def pre_find_module_path(api: Any) -> None:
    api.search_dirs = [str(HERE / "stand_in")]
