"""The recorded form of a call, and the one way to run it that recorder and replayer share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

RNG_SEED = 1234
MODES = ("forward", "grad", "errors", "jvp", "vmap", "vmap_grad")
DIFFERENTIATING = ("grad", "jvp", "vmap_grad")
PROPERTIES = {"T", "H", "mT", "mH"}
# NumPy lacks these dtypes, so their values travel in a wider one that holds them exactly.
CARRIER = {"bfloat16": "float32", "complex32": "complex64"}


@dataclass
class Array:
    """A tensor, or a Python result such as a float, without torch."""

    dtype: str
    data: np.ndarray
    requires_grad: bool = False
    strided: bool = False  # as an input: build it as a non-contiguous view
    tolerance: np.ndarray | float | None = 0.0  # as a result: None checks dtype and shape only

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.data.shape)}"


@dataclass
class Named:
    """`torch.<name>`, called with `value` if there is one: a dtype, layout, Size or device."""

    name: str
    value: Any = None

    def __repr__(self) -> str:
        return self.name if self.value is None else f"{self.name}({self.value})"


@dataclass
class Case:
    target: str  # a path below `torch`; "Tensor.NAME" is looked up on the first argument
    mode: str  # one of MODES
    args: list[Any]
    kwargs: dict[str, Any]
    module: tuple[Any, ...] | None = None  # constructor args and kwargs, dtype, state_dict
    random: bool = True
    raises: type[Exception] | None = None
    expected: dict[str, Array] = field(default_factory=dict)
    maps_all: bool = False  # under vmap: every tensor is mapped, and not only the first

    def __str__(self) -> str:
        made = f"{self.module[:2]}" if self.module else ""
        parts = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{self.target}{made}({', '.join(parts)})"[:200]


def lookup(owner: Any, path: str) -> Any:
    """Follow a dotted path. An absent name is a refusal, unlike an AttributeError inside an op."""
    try:
        for name in path.split("."):
            owner = getattr(owner, name)
    except AttributeError as error:
        raise NotImplementedError(str(error)) from error
    return owner


def build(torch: Any, item: Any, device: str, tensors: list[Any]) -> Any:
    """Turn an encoded value into a live one, appending each tensor made to `tensors`."""
    if isinstance(item, Array):
        data = np.stack([np.ones_like(item.data), item.data], -1) if item.strided else item.data.copy()
        tensor = lookup(torch, "from_numpy")(data)
        tensor = tensor.to(lookup(torch, item.dtype)) if item.dtype in CARRIER else tensor
        tensor = tensor if device == "cpu" else tensor.to(device)
        tensor = tensor[..., 1] if item.strided else tensor
        tensors.append(lookup(tensor, "requires_grad_")() if item.requires_grad else tensor)
        return tensors[-1]
    if isinstance(item, Named):
        found = lookup(torch, item.name)
        return found if item.value is None else found(device if item.name == "device" else item.value)
    if isinstance(item, dict):
        return {key: build(torch, value, device, tensors) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return type(item)(build(torch, value, device, tensors) for value in item)
    return item


def read(torch: Any, value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return Array(type(value).__name__, np.array(value if isinstance(value, (int, float, complex)) else 0))
    dtype, value = str(value.dtype).removeprefix("torch."), value.detach().cpu()
    for resolve in ("resolve_conj", "resolve_neg"):
        value = getattr(value, resolve)() if hasattr(value, resolve) else value
    return Array(dtype, np.array((value.to(getattr(torch, CARRIER[dtype])) if dtype in CARRIER else value).numpy()))


def leaves(value: Any, path: str = "out") -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple, dict)):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, f"{path}[{key}]")
    else:
        yield path, value


def _replaced(value: Any, swaps: dict[int, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, swaps) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, swaps) for item in value)
    return swaps.get(id(value), value)


def prepare(torch: Any, case: Case, device: str) -> tuple[Callable[..., Any], list[Any]]:
    """Do everything short of the call itself; return that call and its input tensors. It may be given others."""
    tensors: list[Any] = []
    name = case.target.removeprefix("Tensor.")
    function = lookup(torch, name) if name == case.target else None
    args, kwargs = build(torch, (case.args, case.kwargs), device, tensors)
    if case.module:
        init_args, init_kwargs, dtype, state = build(torch, case.module, device, [])
        function = function(*init_args, **init_kwargs).to(dtype).to(device).eval()
        function.load_state_dict(state)
    if case.random:
        lookup(torch, "manual_seed")(RNG_SEED)

    def call(*others: Any) -> Any:
        given, named = _replaced((args, kwargs), dict(zip(map(id, tensors), others)))
        found = function or lookup(given.pop(0), name)
        return found if name in PROPERTIES else found(*given, **named)

    return call, tensors


def _wave(torch: Any, like: Any, phase: int, device: str) -> Any:
    wave = np.exp(1j * (0.5 + phase + 1.7 * np.arange(np.prod(tuple(like.shape))))).reshape(tuple(like.shape))
    values = wave.astype(np.complex64) if like.is_complex() else wave.real.astype(np.float32)
    return build(torch, Array("", values), device, [])


def _loss(torch: Any, outputs: Any, device: str) -> Any:
    """One number that depends on every output which has a gradient, or None."""
    tracked = [out for _, out in leaves(outputs) if getattr(out, "requires_grad", False)]
    terms = [(out * _wave(torch, out, index, device)).sum().real for index, out in enumerate(tracked)]
    return sum(terms[1:], terms[0]) if terms else None


def _with_tangents(torch: Any, call: Callable[..., Any], tensors: list[Any], device: str) -> dict[str, Any]:
    ad = torch.autograd.forward_ad
    with ad.dual_level():
        duals = [
            ad.make_dual(each.detach(), _wave(torch, each, at, device).to(each.dtype)) if each.requires_grad else each
            for at, each in enumerate(tensors)
        ]
        results = dict(leaves(call(*duals)))
        for path, out in list(results.items()):
            if isinstance(out, torch.Tensor) and (out.is_floating_point() or out.is_complex()):
                results[path], tangent = ad.unpack_dual(out)
                results[f"grad of {path}"] = torch.zeros_like(out) if tangent is None else tangent.clone()
    return results


def _mapped(torch: Any, case: Case, call: Callable[..., Any], tensors: list[Any], device: str) -> dict[str, Any]:
    """Two samples: the case's own tensors, and the same with smaller floats."""
    dims = tuple(0 if case.maps_all or not at else None for at in range(len(tensors)))
    tracked, tensors = tuple(at for at, each in enumerate(tensors) if each.requires_grad), [t.detach() for t in tensors]
    wholes = [
        each if dim is None else torch.stack([each, each * 0.75 if each.is_floating_point() else each])
        for each, dim in zip(tensors, dims)
    ]
    if case.mode == "vmap":
        return dict(leaves(torch.func.vmap(call, dims)(*wholes)))
    gradient = torch.func.grad(lambda *inputs: _loss(torch, call(*inputs), device), tracked)
    return dict(leaves(torch.func.vmap(gradient, dims)(*wholes), "grad"))


def run(torch: Any, case: Case, device: str = "cpu") -> dict[str, Any]:
    """Return the outputs, any derivatives, and the inputs as the call left them."""
    call, tensors = prepare(torch, case, device)
    if case.mode == "jvp":
        return _with_tangents(torch, call, tensors, device)
    if case.mode in ("vmap", "vmap_grad"):
        return _mapped(torch, case, call, tensors, device)
    results = dict(leaves(call()))
    if case.mode == "grad":
        if (loss := _loss(torch, results, device)) is not None:
            loss.backward()
        results.update(leaves([tensor.grad for tensor in tensors], "grad"))
    return results | dict(leaves(tensors, "input"))


def difference(torch: Any, expected: dict[str, Array], results: dict[str, Any]) -> str | None:
    """Describe the first way in which `results` departs from `expected`, if any."""
    wanted, given = ([path for path in side if path.startswith("out")] for side in (expected, results))
    if wanted != given:
        return f"returned {given[:4]} ({len(given)} values), expected {wanted[:4]} ({len(wanted)})"
    for path, want in expected.items():
        got = read(torch, results[path])
        if repr(got) != repr(want):
            return f"{path} is {got}, expected {want}"
        if want.tolerance is None:
            continue
        same = got.data == want.data
        if want.data.dtype.kind in "fc":
            same = same | (np.isnan(got.data) & np.isnan(want.data)) | (abs(got.data - want.data) <= want.tolerance)
        if not same.all():
            at = int(np.argmin(same))
            return f"{path} element {at} is {got.data.flat[at]}, expected {want.data.flat[at]}"
    return None
