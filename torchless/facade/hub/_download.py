"""Downloads checkpoints into the folder that PyTorch keeps them in."""

import hashlib
import os
import re
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import Request, urlopen

from tqdm import tqdm

import torch

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")
_CHUNK = 1 << 20
_chosen_dir: str | None = None


def _get_torch_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(cache, "torch")))


def get_dir() -> str:
    return _chosen_dir or os.path.join(_get_torch_home(), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    global _chosen_dir
    _chosen_dir = os.path.expanduser(d)


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """`dst` appears only when it is whole, and its SHA-256 starts with `hash_prefix`."""
    destination, digest = Path(dst).expanduser(), hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        draft = Path(folder, "partial")
        with urlopen(Request(url, headers={"User-Agent": "torch.hub"})) as source, draft.open("wb") as file:
            expected = int(source.headers.get("Content-Length") or 0)
            with tqdm(total=expected or None, unit="B", unit_scale=True, disable=not progress) as bar:
                while chunk := source.read(_CHUNK):
                    bar.update(file.write(chunk))
                    digest.update(chunk)
            if file.tell() < expected:
                raise OSError(f"{url} ended after {file.tell()} of {expected} bytes")
        if not digest.hexdigest().startswith(hash_prefix or ""):
            raise RuntimeError(f'invalid hash value (expected "{hash_prefix}", got "{digest.hexdigest()}")')
        draft.replace(destination)


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = False,
) -> Any:
    path = Path(model_dir or Path(get_dir(), "checkpoints"), file_name or os.path.basename(urlparse(url).path))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f'Downloading: "{url}" to {path}', file=sys.stderr)
        in_name = HASH_REGEX.search(path.name) if check_hash else None
        download_url_to_file(url, path, in_name[1] if in_name else None, progress)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if len(members := archive.namelist()) == 1:  # a checkpoint in the legacy format, zipped by its author
                path = Path(archive.extract(members[0], path.parent))
    return torch.load(path, map_location=map_location, weights_only=weights_only)
