"""The marks that a float model carries for a later conversion, which is refused."""

from typing import Any

from torch import Tensor, nn
from torch._refusal import refusing


class _Stub(nn.Module):
    def __init__(self, qconfig: Any = None) -> None:
        super().__init__()
        if qconfig:
            self.qconfig = qconfig

    def forward(self, x: Tensor) -> Tensor:
        return x


class QuantStub(_Stub): ...


class DeQuantStub(_Stub): ...


_ADVICE = "there are no quantised tensors; keep the model in floating point"
for _name in ("convert", "prepare", "prepare_qat", "quantize_dynamic"):
    globals()[_name] = refusing(__name__, _name, _ADVICE)
for _name in ("qint8", "quint8", "qint32"):
    globals()[_name] = refusing("torch", _name, _ADVICE)  # the name that they are pickled by
