"""Brings a GitHub repository into the hub's folder, once the user trusts it."""

import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import Request, urlopen

from torch.hub._download import download_url_to_file, get_dir

_TRUSTED_OWNERS = ("facebookresearch", "facebookincubator", "pytorch", "fairinternal")  # as in PyTorch


def _folder(owner: str, name: str, ref: str) -> Path:
    return Path(get_dir(), re.sub(r"[/\\]", "_", f"{owner}_{name}_{ref}"))


def _default_branch(owner: str, name: str) -> str:
    try:
        urlopen(f"https://github.com/{owner}/{name}/tree/main/").close()
    except HTTPError as error:
        if error.code != 404:
            raise
        return "master"
    except URLError as error:
        if cached := [ref for ref in ("main", "master") if _folder(owner, name, ref).exists()]:
            return cached[0]
        raise RuntimeError(f"GitHub cannot be reached, and {get_dir()} has no copy of {owner}/{name}") from error
    return "main"


def _require_trust(owner: str, name: str, is_cached: bool, trust_repo: Any) -> None:
    if trust_repo not in (True, False, "check", None):
        raise ValueError(f'trust_repo must be True, False or "check", not {trust_repo!r}')
    listed, entry = Path(get_dir(), "trusted_list"), f"{owner}_{name}"
    trusted = is_cached or owner in _TRUSTED_OWNERS or (listed.exists() and entry in listed.read_text().split())
    if trust_repo is False or (trust_repo == "check" and not trusted):
        answer = input(f"{owner}/{name} will run its own code here. Trust it, now and later (y/N)? ").strip().lower()
        if answer in ("", "n", "no"):
            raise Exception("Untrusted repository.")
        if answer not in ("y", "yes"):
            raise ValueError(f"The answer {answer!r} is neither yes nor no.")
    if not trusted:
        with listed.open("a") as file:
            print(entry, file=file)


def _validate_not_a_forked_repo(repo_owner: str, repo_name: str, ref: str) -> None:
    """GitHub also serves a fork's commits under the original's name."""
    for kind in ("branches", "tags"):
        for page in itertools.count(1):
            request = Request(f"https://api.github.com/repos/{repo_owner}/{repo_name}/{kind}?per_page=100&page={page}")
            if token := os.environ.get("GITHUB_TOKEN"):
                request.add_unredirected_header("Authorization", f"token {token}")
            with urlopen(request) as response:
                if not (entries := json.load(response)):
                    break
            if any(entry["name"] == ref or entry["commit"]["sha"].startswith(ref) for entry in entries):
                return
    raise ValueError(f"{repo_owner}/{repo_name} has no branch or tag {ref}. If it is a fork's commit, name that fork.")


def _download(url: str, folder: Path) -> None:
    """An earlier copy stays until the new one is whole."""
    print(f'Downloading: "{url}" to {folder}', file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download_url_to_file(url, packed := Path(scratch, "packed.zip"), progress=False)
        with zipfile.ZipFile(packed) as archive:
            archive.extractall(unpacked := Path(scratch, "unpacked"))  # which keeps every member inside that folder
        if len(tops := list(unpacked.glob("*"))) != 1:
            raise RuntimeError(f"{url} is no repository's archive: it does not hold exactly one folder")
        shutil.rmtree(folder, ignore_errors=True)
        tops[0].rename(folder)


def fetch(github: str, force_reload: bool, trust_repo: Any, verbose: bool, validate: Callable[..., Any] | None) -> Path:
    if not (parts := re.fullmatch(r"([\w.-]+)/([\w.-]+)(?::(.+))?", str(github))):
        raise ValueError(f'{github} is not of the form owner/name[:ref]. For a folder, pass source="local".')
    owner, name, ref = parts.groups()
    folder = _folder(owner, name, ref := ref or _default_branch(owner, name))
    folder.parent.mkdir(parents=True, exist_ok=True)
    _require_trust(owner, name, folder.is_dir(), trust_repo)
    if folder.is_dir() and not force_reload:
        if verbose:
            print(f"Using cache found in {folder}", file=sys.stderr)
        return folder
    if validate:
        validate(owner, name, ref)
    archives = f"https://github.com/{owner}/{name}/zipball"
    try:
        _download(f"{archives}/{quote(ref)}", folder)
    except HTTPError as error:
        if error.code != 300:
            raise
        _download(f"{archives}/refs/heads/{quote(ref)}", folder)  # a tag has the same name, and the branch wins
    return folder
