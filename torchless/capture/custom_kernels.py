"""Records a custom operator that reads values, as a loop over experts does, as one step that replays run as Python."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torchless.capture.guards import object_kinds, purity
from torchless.capture.recorder import Recorder
from torchless.core.autograd import graph
from torchless.core.dispatch import operators
from torchless.core.forms import torch_function
from torchless.core.forms.registry import OPS
from torchless.core.lazy import fusion, observing
from torchless.core.tensor import Tensor, devices, dtypes, uninitialised
from torchless.core.tensor.layout import packed
from torchless.core.tensor.storage import Storage

Kernel = Callable[..., Any]

_READING = frozenset(("item", "tolist", "nonzero", "unique"))
_HARMLESS = frozenset((*_READING, *dtypes.BY_NAME, *(name for name in vars(math) if name[0] != "_")))
_HARMLESS |= set("shape ndim dtype device T mT size dim numel float half long to nn functional append".split())
_BEYOND_VALUES = ("set_", "resize_", "resize_as_", "as_strided", "as_strided_", "requires_grad_", "record_stream")


def recorded(recorder: Recorder, kernel: Kernel, fake: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The kernel's result, or NotImplemented if it is to be traced like any other code."""
    values = [*args, *kwargs.values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not all(_is_plain(value) or object_kinds.is_constant(value) for value in values) or not _only_reads(kernel):
        return NotImplemented
    blanks, names = [... if isinstance(value, Tensor) else value for value in values], list(kwargs)
    versions = [tensor._storage.version for tensor in tensors]
    try:
        with observing.paused():
            promised = _call(fake, blanks, names, *map(_on_meta, tensors))
    except Exception:  # as there is when a size depends on values
        return NotImplemented
    for tensor in tensors:
        fusion.materialise(tensor._storage)
    try:
        with observing.paused():
            sample = kernel(*args, **kwargs)
    except Exception:
        recorder.refuse("meets an error in a custom operator")
        raise
    if versions != [tensor._storage.version for tensor in tensors] or not _is_as_promised(sample, promised, tensors):
        recorder.refuse("calls a custom operator that departs from its schema or its fake kernel")
        return sample
    return recorder.compute(functools.partial(_call, kernel, blanks, names), tensors, (Exception,))


def _call(kernel: Kernel, blanks: Sequence[Any], names: Sequence[str], *tensors: Tensor) -> Any:
    """The tensors take the places of the ellipses. The last values are those of the keywords."""
    rest, count = iter(tensors), len(blanks) - len(names)
    values = [next(rest) if value is ... else value for value in blanks]
    with graph.grad_enabled(False):
        return kernel(*values[:count], **dict(zip(names, values[count:])))


def _only_reads(kernel: Kernel) -> bool:
    """Whether it reads values, and can neither keep a tensor, draw a number nor see the state of its caller."""
    names = purity.attributes_of(kernel, lambda module: module is math or object_kinds.is_facade(module.__name__))
    return names is not None and not _READING.isdisjoint(names) and all(map(_is_harmless, names))


def _is_harmless(name: str) -> bool:
    if name in _HARMLESS:
        return True
    is_op = any(f"{owner}.{name}" in OPS for owner in ("torch", "Tensor", "torch.nn.functional"))
    overloads = operators.aten_lines().get(f"aten::{name}", ()) if is_op and name not in _BEYOND_VALUES else ()
    return bool(overloads) and not any("nondeterministic_seeded" in labels for _, labels, _ in overloads)


def _is_plain(value: Any) -> bool:
    if not isinstance(value, Tensor) or torch_function.overrides(type(value)):
        return False
    return type(value._storage) is Storage and value._layout.backend is not None


def _on_meta(tensor: Tensor) -> Tensor:
    return uninitialised(packed(tensor.shape, tensor.dtype, devices.META))


def _is_as_promised(result: Any, promised: Any, inputs: Sequence[Tensor]) -> bool:
    parts, fakes = (each if type(each) is tuple else (each,) for each in (result, promised))
    if len(parts) != len(fakes) or not all(
        _is_plain(part) and isinstance(fake, Tensor) for part, fake in zip(parts, fakes)
    ):
        return False
    are_new = len({part._storage for part in parts} - {tensor._storage for tensor in inputs}) == len(parts)
    return are_new and all(
        part._layout.dense and not part._layout.math_bits and (part.shape, part.dtype) == (fake.shape, fake.dtype)
        for part, fake in zip(parts, fakes)
    )
