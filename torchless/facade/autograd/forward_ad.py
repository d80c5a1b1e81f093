"""Forward-mode derivatives with dual tensors, which carry a tangent."""

import contextlib
from typing import Any, NamedTuple

from torchless.core.autograd.forward import Dual
from torchless.core.tensor import Tensor

__all__ = ["UnpackedDualTensor", "dual_level", "enter_dual_level", "exit_dual_level", "make_dual", "unpack_dual"]
_open: list[Dual] = []


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


def enter_dual_level() -> int:
    if _open:
        raise RuntimeError("Nested forward mode AD is not supported by dual_level. Nest torch.func.jvp instead.")
    _open.append(Dual().__enter__())
    return 0


def _level(level: int | None) -> Dual:
    if not _open or level:
        raise RuntimeError("There is no such level of forward AD. Enter one with dual_level().")
    return _open[0]


def exit_dual_level(*, level: int | None = None) -> None:
    _level(level).__exit__()
    _open.clear()


class dual_level(contextlib.ContextDecorator):
    """Tangents last until it ends."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: Any) -> None:
        exit_dual_level()


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    return _level(level).make_dual(tensor, tangent)


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    return UnpackedDualTensor(*_level(level).unpack(tensor)) if _open else UnpackedDualTensor(tensor, None)
