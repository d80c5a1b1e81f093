"""`torch.amp.GradScaler` for `cuda`."""

from typing import Any

import torch
from torch.amp.grad_scaler import *  # noqa: F403


class GradScaler(torch.amp.GradScaler):  # type: ignore[no-redef]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)
