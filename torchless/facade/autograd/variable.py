"""`Variable`, the old name for a tensor that autograd tracks."""

from collections.abc import Callable

from torchless.core.tensor import Tensor
from torchless.core.tensor.thread_state import mode


class _Engine:
    @staticmethod
    def queue_callback(callback: Callable[[], None]) -> None:
        """Call this when the running backward pass has finished."""
        if not mode.passes:
            raise RuntimeError("Final callbacks can only be installed during backward pass.")
        mode.passes[-1].callbacks.append(callback)


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __call__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:
        return data.detach().requires_grad_(requires_grad)


class Variable(metaclass=_AnyTensor):
    _execution_engine = _Engine()
