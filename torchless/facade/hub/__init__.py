"""Models from the `hubconf.py` of a folder or a GitHub repository, and checkpoints from URLs."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.hub._download import (
    HASH_REGEX,
    _get_torch_home,
    download_url_to_file,
    get_dir,
    load_state_dict_from_url,
    set_dir,
    tqdm,
    urlparse,
)
from torch.hub._repository import _validate_not_a_forked_repo, fetch

__all__ = ["download_url_to_file", "get_dir", "help", "list", "load", "load_state_dict_from_url", "set_dir"]


@contextlib.contextmanager
def _hubconf(folder: Any) -> Iterator[ModuleType]:
    """Its folder's modules can be imported meanwhile."""
    spec: Any = importlib.util.spec_from_file_location("hubconf", Path(folder, "hubconf.py"))
    sys.path.insert(0, str(folder))
    try:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        yield module
    finally:
        sys.path.remove(str(folder))


def _entry_point(hubconf: ModuleType, model: str) -> Any:
    if not isinstance(model, str):
        raise ValueError(f"a model is given by the name of its function, not by a {type(model).__name__}")
    if missing := [name for name in getattr(hubconf, "dependencies", ()) if not importlib.util.find_spec(name)]:
        raise RuntimeError(f"Missing dependencies: {', '.join(missing)}")
    if not callable(function := getattr(hubconf, model, None)):
        raise RuntimeError(f"{hubconf.__file__} has no function {model}")
    return function


def _fetch(github: str, force_reload: bool, trust_repo: Any, verbose: bool, skip_validation: bool) -> Path:
    # Looked up here, where programs replace it to get round GitHub's rate limit.
    return fetch(github, force_reload, trust_repo, verbose, None if skip_validation else _validate_not_a_forked_repo)


def load(
    repo_or_dir: Any,
    model: str,
    *args: Any,
    source: str = "github",
    trust_repo: Any = "check",
    force_reload: bool = False,
    verbose: bool = True,
    skip_validation: bool = False,
    **kwargs: Any,
) -> Any:
    """Runs the repository's code. `repo_or_dir` is `owner/name[:ref]`, or a folder with `source="local"`."""
    if source.lower() not in ("github", "local"):
        raise ValueError(f'source must be "github" or "local", not "{source}"')
    if source.lower() == "github":
        repo_or_dir = _fetch(repo_or_dir, force_reload, trust_repo, verbose, skip_validation)
    with _hubconf(repo_or_dir) as hubconf:
        return _entry_point(hubconf, model)(*args, **kwargs)


def list(
    github: str,
    force_reload: bool = False,
    skip_validation: bool = False,
    trust_repo: Any = "check",
    verbose: bool = True,
) -> Any:
    with _hubconf(_fetch(github, force_reload, trust_repo, verbose, skip_validation)) as hubconf:
        return sorted(name for name, value in vars(hubconf).items() if callable(value) and not name.startswith("_"))


def help(
    github: str, model: str, force_reload: bool = False, skip_validation: bool = False, trust_repo: Any = "check"
) -> Any:
    with _hubconf(_fetch(github, force_reload, trust_repo, True, skip_validation)) as hubconf:
        return _entry_point(hubconf, model).__doc__
