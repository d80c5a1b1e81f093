"""What a tensor says about itself, and the ways to change which memory it views."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchless.core.autograd import graph, versions
from torchless.core.dispatch import state
from torchless.core.dispatch.batching import is_sample
from torchless.core.dispatch.traits import without_variants
from torchless.core.forms.registry import op
from torchless.core.lazy import fusion
from torchless.core.ops.views import detach
from torchless.core.primitives import untyped_storage, writing
from torchless.core.primitives.factories import shape_of
from torchless.core.primitives.pinning import pin
from torchless.core.tensor import Tensor, math_bits, memory_formats
from torchless.core.tensor.layout import Layout, packed_strides, sizes_of, strided
from torchless.core.tensor.pinned_memory import is_pinned
from torchless.core.tensor.storage import Storage
from torchless.errors import UnsupportedError


def _data(tensor: Tensor) -> Tensor:
    data = detach(tensor)
    data._counts_writes = False
    return data


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if not isinstance(data, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
    if not has_compatible_type(tensor, data):
        raise RuntimeError(
            "Attempted to call `variable.set_data(tensor)`, but `variable` and `tensor` have incompatible tensor type."
        )
    if graph.requires_grad(tensor) and data.dtype._kind not in "fc":
        raise RuntimeError("a tensor that requires gradients takes only floating point or complex .data")
    if is_sample(tensor) or is_sample(data):
        raise RuntimeError("vmap: a tensor's .data cannot be set here")
    if type(data._storage) is state.WrapperStorage:  # PyTorch takes only its sizes, and so keeps stale inner tensors
        tensor.__dict__.update(vars(data))
    _repoint(tensor, data._storage, data._layout, data._offset)


def _repoint(tensor: Tensor, storage: Storage, layout: Layout, offset: int) -> None:
    version = versions.version_of(tensor)
    if storage is not tensor._storage:
        storage.tracked |= graph.history_of(tensor) is not None
        tensor._base = None
    tensor._storage, tensor._layout, tensor._offset = storage, layout, offset
    if version is not None:
        versions.set_version(tensor, version)


@op("torch._has_compatible_shallow_copy_type")
def has_compatible_type(input: Tensor, other: Tensor) -> bool:
    if type(input) is not type(other) and not state.subclasses.isdisjoint((type(input), type(other))):
        return False
    return (input._layout.backend is None) == (other._layout.backend is None)


def _is_on(kind: str) -> property:
    return property(lambda tensor: tensor._layout.device.type == kind)


Tensor.data = property(_data, _set_data)
Tensor.layout = memory_formats.LAYOUTS["strided"]
Tensor.itemsize = property(lambda tensor: tensor._layout.dtype.itemsize)
Tensor.nbytes = property(lambda tensor: tensor._layout.numel * tensor._layout.dtype.itemsize)
Tensor.is_sparse = Tensor.is_sparse_csr = Tensor.is_quantized = Tensor.is_nested = Tensor.is_mkldnn = False
for _kind in ("cpu", "cuda", "meta", "mps", "xpu", "xla", "ipu", "mtia", "maia", "vulkan"):
    setattr(Tensor, f"is_{_kind}", _is_on(_kind))

_QUESTIONS: dict[str, Callable[..., Any]] = {
    "is_floating_point": lambda input: input._layout.dtype.is_floating_point,
    "is_complex": lambda input: input._layout.dtype.is_complex,
    "is_signed": lambda input: input._layout.dtype.is_signed,
    "is_same_size": lambda input, other: input.shape == other.shape,
    "get_device": lambda input: -1 if input.device.index is None else input.device.index,
    "is_distributed": lambda input: False,
    "Tensor.dense_dim": lambda input: input.ndim,
    "Tensor.sparse_dim": lambda input: 0,
    "Tensor.to_dense": lambda input, *, masked_grad=None: input,
    "torch.numel": lambda input: input.numel(),
    "Tensor.element_size": lambda input: input._layout.dtype.itemsize,
    "Tensor.dim_order": lambda input: tuple(range(input.ndim) if input._layout.contiguous else input._layout.order()),
    "Tensor.untyped_storage": untyped_storage.of,
    "Tensor.is_pinned": lambda input: is_pinned(input._storage),
    "Tensor.is_shared": lambda input: untyped_storage.of(input).is_shared(),
    "Tensor._is_view": lambda input: input._base is not None,
}
for _name, _answer in _QUESTIONS.items():
    op(_name)(without_variants(_answer))


@op("Tensor.data_ptr", "Tensor.const_data_ptr")
def data_ptr(input: Tensor) -> int:
    if not input.numel() or type(input._storage) is state.WrapperStorage:
        return 0
    return untyped_storage.address(input._storage) + input._offset * input.dtype.itemsize


@op("Tensor.is_set_to")
def is_set_to(input: Tensor, tensor: Tensor) -> bool:
    same_start = input._storage is tensor._storage and input._offset == tensor._offset
    same_start = same_start and not math_bits.found_in((input, tensor))  # PyTorch compares their resolved copies
    return same_start and input.shape == tensor.shape and input.stride() == tensor.stride()


@op("Tensor.pin_memory")
def pin_memory(input: Tensor) -> Tensor:
    if is_pinned(input._storage):
        return input
    copy = input.clone()
    pin(copy._storage, input.device)
    return copy


@op("Tensor.record_stream")
def record_stream(input: Tensor, stream: Any) -> None:
    """A device orders its kernels and uploads itself, so memory is never reused while another stream still needs it."""
    if input.device.type in ("cpu", "meta"):
        raise NotImplementedError(f"record_stream needs a tensor on a GPU, not on {input.device}")


@op("Tensor.share_memory_")
def share_memory_(input: Tensor) -> Tensor:
    untyped_storage.of(input).share_memory_()
    return input


@op("Tensor.set_")
def set_(input: Tensor, source: Any = None, storage_offset: int = 0, size: Any = None, stride: Any = None) -> Tensor:
    if graph.tracking(input):
        raise RuntimeError("set_() cannot be recorded for a tensor that requires grad; call it under torch.no_grad()")
    dtype, device = input.dtype, input.device
    if source is None:
        source = input.new_empty(0)
    if getattr(source, "dtype", dtype) is not dtype or source.device is not device:
        raise RuntimeError(f"Could not set a {dtype} tensor on {device} to memory of another dtype or device")
    whole = source if isinstance(source, Tensor) else source.untyped()._as_tensor(dtype)
    layout, offset = whole._layout, whole._offset
    if size is not None:
        size, offset = sizes_of([size]), offset + storage_offset
        stride = sizes_of([stride]) if stride else packed_strides(size, range(len(size)))
        if len(size) != len(stride) or min((*size, *stride, offset)) < 0:
            raise RuntimeError(f"sizes {size}, strides {stride} and offset {offset} must agree and not be negative")
        layout = strided(size, stride, dtype, device)
        if layout.numel and (needed := layout.nbytes + offset * dtype.itemsize) > whole._storage.nbytes:
            fusion.resize(whole._storage, needed, device)
    versions.count_change(input)
    _repoint(input, whole._storage, math_bits.with_bits(layout, input._layout.math_bits), offset)
    return input


@op("Tensor.resize_")
def resize_(
    input: Tensor, *sizes: Any, size: Any = None, memory_format: memory_formats.memory_format | None = None
) -> Tensor:
    shape = shape_of(sizes, size)
    if shape != input.shape or memory_format is not None:
        if graph.requires_grad(input):
            raise RuntimeError("cannot resize variables that require grad")
        if is_sample(input):
            raise UnsupportedError("torchless cannot resize a mapped tensor in place. Use reshape or new_empty")
        layout = memory_formats.in_format(shape, input.dtype, input.device, memory_format)
        if shape != input.shape:
            versions.count_change(input)
        writing.resize(input, shape)
        input._layout = math_bits.with_bits(layout, input._layout.math_bits)
    return input


@op("Tensor.resize")
def resize(input: Tensor, *sizes: Any) -> Tensor:
    return input.reshape(*sizes)


@op("Tensor.resize_as")
def resize_as(input: Tensor, tensor: Tensor) -> Tensor:
    return input.reshape(tensor.shape)


@op("Tensor.resize_as_", "torch.resize_as_")
def resize_as_(
    input: Tensor, the_template: Tensor, *, memory_format: memory_formats.memory_format | None = None
) -> Tensor:
    if memory_format is memory_formats.preserve_format:
        memory_format = memory_formats.suggested(the_template._layout)
    return resize_(input, the_template.shape, memory_format=memory_format)
