"""The tracer's symbolic numbers, and the checks that work on them and on plain ones."""

from collections.abc import Callable
from typing import Any

from torch._refusal import refusing
from torchless.core.ops import creation
from torchless.core.tensor import Tensor, dtypes

__all__ = ["SymBool", "SymFloat", "SymInt", "_assert", "_check", "_check_is_size", "_check_tensor_all"]
__all__ += ["_check_tensor_all_with", "_check_with", "sym_float", "sym_int", "sym_max", "sym_min"]
__all__ += ["_assert_async", "_shape_as_tensor", "while_loop"]

Message = Callable[[], str] | None

SymInt, SymFloat, SymBool = (
    refusing("torch", name, "sizes are always plain numbers") for name in ("SymInt", "SymFloat", "SymBool")
)
sym_int, sym_float, sym_max, sym_min = int, float, max, min


def _check_with(error_type: type[Exception], cond: bool, message: Message) -> None:
    if not isinstance(cond, bool):
        raise TypeError(f"cond must be a bool, but got {type(cond)}")
    if not cond:
        raise error_type("Expected cond to be True, but got False." if message is None else message())


def _check(cond: bool, message: Message = None) -> None:
    _check_with(RuntimeError, cond, message)


def _check_is_size(i: int, message: Message = None, *, max: int | None = None) -> None:
    _check(i >= 0 and (max is None or i <= max), message)


def _check_tensor_all_with(error_type: type[Exception], cond: Any, message: Message = None) -> None:
    _check_with(error_type, bool(cond.all()), message)


def _check_tensor_all(cond: Any, message: Message = None) -> None:
    _check_tensor_all_with(RuntimeError, cond, message)


def _assert(condition: Any, message: str) -> Any:
    if type(condition) is not Tensor and hasattr(condition, "__torch_function__"):  # a traced value becomes a node
        from torch.overrides import handle_torch_function

        return handle_torch_function(_assert, (condition,), condition, message)
    if not condition:
        raise AssertionError(message)
    return None


def _assert_async(input: Any, assert_msg: str = "The tensor's one value is zero") -> None:
    """It waits for the value, so the error comes at this call."""
    _check(input.is_meta or bool(input), lambda: assert_msg)


def _shape_as_tensor(input: Any) -> Any:
    return creation.tensor(input.shape, dtype=dtypes.int64, device="cpu")


def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    while cond_fn(*carried_inputs):
        carried_inputs = body_fn(*carried_inputs)
    return tuple(carried_inputs)
