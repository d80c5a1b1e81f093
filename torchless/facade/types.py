"""Aliases for annotations."""

import os
from typing import IO

import torch

Number = int | float | bool
Device = torch.device | str | int | None
FileLike = str | os.PathLike[str] | IO[bytes]
_size = torch.Size | list[int] | tuple[int, ...]
_device, _dtype, _layout = torch.device, torch.dtype, torch.layout
_bool, _float, _int = bool, float, int
