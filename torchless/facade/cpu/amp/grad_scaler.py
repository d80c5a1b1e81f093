"""`torch.amp.GradScaler` for the CPU."""

from typing import Any

import torch


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cpu", *args, **kwargs)
