"""Layers that pad the last one, two or three dimensions."""

from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules._layer import Size, settings
from torch.nn.modules.module import Module
from torch.nn.modules.utils import _ntuple

__all__ = [
    "CircularPad1d", "CircularPad2d", "CircularPad3d", "ConstantPad1d", "ConstantPad2d", "ConstantPad3d",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d", "ReplicationPad3d",
    "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


class _Pad(Module):
    _spatial_rank: int
    _pad_mode: str

    def __init__(self, padding: Size) -> None:
        super().__init__()
        self.padding = _ntuple(2 * self._spatial_rank)(padding)

    def forward(self, input: Tensor) -> Tensor:
        if self._pad_mode == "circular" and input.dim() - self._spatial_rank not in (1, 2):
            raise ValueError(
                f"expected {self._spatial_rank + 1}D or {self._spatial_rank + 2}D input (got {input.dim()}D input)"
            )
        return F.pad(input, self.padding, self._pad_mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_Pad):
    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, "constant", self.value)

    def extra_repr(self) -> str:
        return ", ".join(settings(self, "padding", "value"))


class _ZeroPad(_ConstantPadNd):
    extra_repr = _Pad.extra_repr

    def __init__(self, padding: Size) -> None:
        super().__init__(padding, 0.0)


class ConstantPad1d(_ConstantPadNd):
    _spatial_rank = 1


class ConstantPad2d(_ConstantPadNd):
    _spatial_rank = 2


class ConstantPad3d(_ConstantPadNd):
    _spatial_rank = 3


class ZeroPad1d(_ZeroPad, ConstantPad1d):
    pass


class ZeroPad2d(_ZeroPad, ConstantPad2d):
    pass


class ZeroPad3d(_ZeroPad, ConstantPad3d):
    pass


class _ReflectionPadNd(_Pad):
    _pad_mode = "reflect"


class ReflectionPad1d(_ReflectionPadNd):
    _spatial_rank = 1


class ReflectionPad2d(_ReflectionPadNd):
    _spatial_rank = 2


class ReflectionPad3d(_ReflectionPadNd):
    _spatial_rank = 3


class _ReplicationPadNd(_Pad):
    _pad_mode = "replicate"


class ReplicationPad1d(_ReplicationPadNd):
    _spatial_rank = 1


class ReplicationPad2d(_ReplicationPadNd):
    _spatial_rank = 2


class ReplicationPad3d(_ReplicationPadNd):
    _spatial_rank = 3


class _CircularPadNd(_Pad):
    _pad_mode = "circular"


class CircularPad1d(_CircularPadNd):
    _spatial_rank = 1


class CircularPad2d(_CircularPadNd):
    _spatial_rank = 2


class CircularPad3d(_CircularPadNd):
    _spatial_rank = 3
