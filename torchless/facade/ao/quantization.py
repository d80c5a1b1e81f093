"""The marks that a float model carries for a later conversion, which is refused."""

from typing import Any

from torch import Tensor, nn


class _Stub(nn.Module):
    def __init__(self, qconfig: Any = None) -> None:
        super().__init__()
        if qconfig:
            self.qconfig = qconfig

    def forward(self, x: Tensor) -> Tensor:
        return x


class QuantStub(_Stub): ...


class DeQuantStub(_Stub): ...
