"""One process's wrapper for several GPUs. torchless serves the case of one GPU or none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules.module import Module
from torch.utils._pytree import tree_map_only
from torchless.errors import UnsupportedError


def _gpu(device: int | str | torch.device) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def _moved(data: Any, device: int | str | torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(_gpu(device)), data)


class DataParallel(Module):
    def __init__(
        self, module: Module, device_ids: Sequence[Any] | None = None, output_device: Any = None, dim: int = 0
    ) -> None:
        super().__init__()
        gpus = range(torch.cuda.device_count())
        self.device_ids, self.dim = list(device_ids or gpus) if gpus else [], dim
        if len(self.device_ids) > 1:
            raise UnsupportedError(
                "DataParallel over several GPUs is not supported, because one process would drive them in turn. "
                "Use DistributedDataParallel under mpiexec, or pass one device in device_ids."
            )
        self.module = module.to(_gpu(self.device_ids[0])) if self.device_ids else module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            args, kwargs = _moved((args, kwargs), self.device_ids[0])
        return self.module(*args, **kwargs)
