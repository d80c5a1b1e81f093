"""`assert_close`: pairs up two nested values and compares each pair."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import torch
from torchless.closeness import default_tolerances, mismatch, to_array

_BOOLEANS = (bool, np.bool_)
_NUMBERS = (int, float, complex, np.number)
_ARRAYS = (torch.Tensor, np.ndarray)
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # which promote to nothing

Path = tuple[object, ...]


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Require `|actual - expected| <= atol + rtol * |expected|` of tensors, arrays, numbers, and containers of them."""
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError(f"Both 'rtol' and 'atol' must be given, or neither, but got no {'ar'[rtol is None]}tol.")
    tolerances = None if rtol is None or atol is None else (rtol, atol)
    rules = _Rules(tolerances, equal_nan, check_device, check_dtype, check_layout, check_stride)
    for path, ours, theirs in list(_pairs(actual, expected, (), allow_subclasses)):
        if problem := rules.problem(ours, theirs):
            text = problem + _place(path)
            raise AssertionError(msg(text) if callable(msg) else text if msg is None else msg)


def assert_allclose(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    msg: str = "",
) -> None:
    warnings.warn("assert_allclose is deprecated: use torch.testing.assert_close", FutureWarning, stacklevel=2)
    actual = torch.as_tensor(actual)
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=actual.dtype)
    if rtol is None and atol is None:
        defaults = {torch.float16: (1e-3, 1e-3), torch.float32: (1e-4, 1e-5), torch.float64: (1e-5, 1e-8)}
        rtol, atol = map(max, zip(*(defaults.get(tensor.dtype, (0.0, 0.0)) for tensor in (actual, expected))))
    assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan, check_dtype=False, msg=msg or None)


def _place(path: Path) -> str:
    return "\n\nThe failure occurred for item " + "".join(f"[{key!r}]" for key in path) if path else ""


def _pairs(actual: Any, expected: Any, path: Path, allow_subclasses: bool) -> Iterator[tuple[Path, Any, Any]]:
    def both(kinds: Any) -> bool:
        return isinstance(actual, kinds) and isinstance(expected, kinds)

    def either(kinds: Any) -> bool:
        return isinstance(actual, kinds) or isinstance(expected, kinds)

    if both(Mapping) or (both(Sequence) and not either(str)):
        if both(Mapping) and actual.keys() != expected.keys():
            unpaired = sorted(actual.keys() ^ expected.keys(), key=repr)
            raise AssertionError(f"The keys of the mappings do not match: only one has {unpaired}{_place(path)}")
        if len(actual) != len(expected):
            raise AssertionError(
                f"The length of the sequences mismatch: {len(actual)} != {len(expected)}{_place(path)}"
            )
        for key in actual if both(Mapping) else range(len(actual)):
            yield from _pairs(actual[key], expected[key], (*path, key), allow_subclasses)
        return
    related = isinstance(actual, type(expected)) or isinstance(expected, type(actual))
    arrays = both(_ARRAYS) and (related if allow_subclasses else type(actual) is type(expected))
    if not (arrays or both(_BOOLEANS) or both(_NUMBERS) or either(type(None))):
        raise TypeError(f"Cannot compare inputs of type {type(actual)} and {type(expected)}.{_place(path)}")
    yield path, actual, expected


@dataclass
class _Rules:
    tolerances: tuple[float, float] | None
    equal_nan: bool
    check_device: bool
    check_dtype: bool
    check_layout: bool
    check_stride: bool

    def problem(self, actual: Any, expected: Any) -> str | None:
        if actual is None or expected is None:
            return None if actual is expected else f"None mismatch: {actual} is not {expected}"
        if isinstance(actual, _BOOLEANS) and isinstance(expected, _BOOLEANS):
            return None if actual == expected else f"Booleans mismatch: {actual} is not {expected}"
        if isinstance(actual, _NUMBERS):
            return self._of_numbers(*(x.item() if isinstance(x, np.number) else x for x in (actual, expected)))
        return self._of_tensors(*(x if isinstance(x, torch.Tensor) else torch.as_tensor(x) for x in (actual, expected)))

    def _of_numbers(self, actual: complex, expected: complex) -> str | None:
        if self.check_dtype and type(actual) is not type(expected):
            return f"The (d)types do not match: {type(actual)} != {type(expected)}."
        if actual == expected:
            return None
        arrays = [np.array(x, float if isinstance(x, int) and abs(x) >= 2**63 else None) for x in (actual, expected)]
        return self._of_values(arrays, [array.dtype for array in arrays])

    def _of_tensors(self, actual: torch.Tensor, expected: torch.Tensor) -> str | None:
        if actual.layout is torch.jagged and expected.layout is torch.jagged:
            lengths = self._of_tensors(actual.offsets(), expected.offsets())
            return lengths or self._of_tensors(actual.values(), expected.values())
        has_strides = self.check_stride and actual.layout is torch.strided and expected.layout is torch.strided
        strides = (actual.stride(), expected.stride()) if has_strides else (None, None)
        for name, checked, ours, theirs in (
            ("shape", True, actual.shape, expected.shape),
            ("layout", self.check_layout, actual.layout, expected.layout),
            ("stride()", has_strides, *strides),
            ("device", self.check_device, actual.device, expected.device),
            ("dtype", self.check_dtype, actual.dtype, expected.dtype),
        ):
            if checked and ours != theirs:
                return f"The values for attribute '{name}' do not match: {ours} != {theirs}."
        if "meta" in (actual.device.type, expected.device.type):
            return None
        if actual.layout is not expected.layout:
            actual, expected = actual.to_dense(), expected.to_dense()
        elif actual.layout is not torch.strided:
            return self._of_sparse(actual, expected)
        kinds = (torch.int64 if x.dtype in _WIDE_UNSIGNED else x.dtype for x in (actual, expected))
        common = torch.promote_types(*kinds) if actual.dtype != expected.dtype else actual.dtype
        return self._of_values([to_array(x.to(common)) for x in (actual, expected)], [actual.dtype, expected.dtype])

    def _of_sparse(self, actual: Any, expected: Any) -> str | None:
        """Entry by entry, as they are stored."""
        if actual._indices().shape != expected._indices().shape:
            sizes = " != ".join(str(tuple(x._indices().shape)) for x in (actual, expected))
            return f"The numbers of sparse dimensions and of specified values do not match: {sizes}."
        exact = replace(self, tolerances=(0, 0), check_stride=False)
        if problem := exact._of_tensors(actual._indices(), expected._indices()):
            return f"Sparse indices: {problem}"
        problem = replace(self, check_stride=False)._of_tensors(actual._values(), expected._values())
        return problem and f"Sparse values: {problem}"

    def _of_values(self, arrays: list[np.ndarray], dtypes: list[Any]) -> str | None:
        actual, expected = arrays
        rtol, atol = self.tolerances or map(max, zip(*map(default_tolerances, dtypes)))
        if not (found := mismatch(actual, expected, rtol, atol, self.equal_nan)):
            return None
        relation = "close" if rtol or atol else "equal"
        if expected.ndim:
            return f"Tensor-likes are not {relation}!\n\n{found}"
        return (
            f"Scalars are not {relation}!\n\nExpected {expected.item()} but got {actual.item()}.\n"
            f"Absolute difference: {found.absolute} (up to {atol} allowed)\n"
            f"Relative difference: {found.relative} (up to {rtol} allowed)"
        )
