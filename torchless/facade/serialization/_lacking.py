"""Names of PyTorch's that a file may hold and torchless lacks. No setting of `torch.load` helps with those."""

import pickle
import re
import sys
from pathlib import Path

import torch
from torch._refusal import is_refusing
from torchless.errors import UnsupportedError

_QUANTISED = re.compile(r"torch\.(_utils\._rebuild_qtensor|Q\w+Storage|qu?int\w+|per_(tensor|channel)_\w+|ao\.nn\..+)")


class LackingGlobal(UnsupportedError, pickle.UnpicklingError):
    """Also what PyTorch raises for a name that is not allowed."""


def _is_lacking(module: str, name: str) -> bool:
    """Found without importing the module, since the file chose it."""
    if module in sys.modules:
        owner, member = sys.modules[module], name.partition(".")[0]
        return not hasattr(owner, member) or is_refusing(getattr(owner, member))
    source = Path(torch.__path__[0], *module.split(".")[1:])
    return not source.is_dir() and not Path(f"{source}.py").exists()


def refuse_if_lacking(module: str, name: str) -> None:
    if module.partition(".")[0] != "torch" or not _is_lacking(module, name):
        return
    if _QUANTISED.fullmatch(f"{module}.{name}"):
        raise UnsupportedError("This file holds quantised tensors. With PyTorch, dequantise and save them.")
    raise LackingGlobal(
        f"This file needs {module}.{name}, which torchless lacks. With PyTorch, save its contents as plain tensors."
    )
