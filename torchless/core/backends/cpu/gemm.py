"""Matmuls in any layout that pack their operands a tile at a time, as BLAS does."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from torchless.core.backends.common.matmul import GEMV_ROWS, Composed, for_gemm, is_row_major, one_launch, suits_gemm
from torchless.core.lazy import fusion
from torchless.core.primitives.reducing import reduced
from torchless.core.routes.candidate import Candidate
from torchless.core.routes.matmul import multiply
from torchless.core.routes.problems import Matmul, Route
from torchless.core.tensor import Tensor, dtypes, empty
from torchless.engine.backends.cpu import amx
from torchless.engine.backends.cpu.cpu_device import host, pool
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.cpu import blas_matmul, packed_matmul
from torchless.mappings.kernels.cpu.register_tiles import AMX_ROWS, LINES, Unit, panel_width

_LEAST_PACKED_WORK = 1 << 18  # multiplications. Fewer would not earn back a kernel's compilation
_NARROW = 128  # values between a left operand's steps of k, up to which they are read in place
_LEAST_SPLIT_WORK = 1 << 24  # multiplications that make up for a second launch
_PACKED_DTYPES = dtypes.float32, dtypes.bfloat16, dtypes.float16
_WIDENED_VALUES = 1 << 21  # of a half-precision operand, at a time


def _is_for_blas(problem: Matmul) -> bool:
    """BLAS tells rows from columns by their strides, so no size may be 1."""
    return problem.out.dtype.is_floating_point and min(problem.sizes[1:]) > 1 and host.has_blas


def _is_square_enough(problem: Matmul) -> bool:
    return min(problem.out.shape[-2:]) > GEMV_ROWS


class _InTiles(Candidate[Matmul]):
    kind = "matmul"

    @abstractmethod
    def kernel(self, problem: Matmul) -> tuple[Callable[..., None], tuple[int, int], dict[str, Any]]:
        """With the sizes of a piece of work, and its options."""

    def build(self, problem: Matmul) -> Route:
        kernel, tile, options = self.kernel(problem)
        return one_launch(kernel, problem, *tile, work=problem.work // 16, **options)


class _Packed(_InTiles):
    name = "packed matmul"
    unit: Unit = "fma"

    def supports(self, problem: Matmul) -> bool:
        is_typed = problem.a.dtype in _PACKED_DTYPES and problem.b.dtype in _PACKED_DTYPES
        return is_typed and suits_gemm(problem.a) and suits_gemm(problem.b)

    def pays(self, problem: Matmul) -> bool:
        _, m, n, k = problem.sizes
        if problem.b.dtype is dtypes.float32:
            return llvm.vector_lanes() == 16 and min(m, n) >= 16 and k > 1 and problem.work >= _LEAST_PACKED_WORK
        return llvm.vector_lanes() >= 8 and _is_square_enough(problem) and problem.work >= _LEAST_PACKED_WORK

    def kernel(self, problem: Matmul) -> tuple[Callable[..., None], tuple[int, int], dict[str, Any]]:
        (count, m, n, k), width = problem.sizes, panel_width(llvm.vector_lanes())
        panels, lines = -(-n // width), 2 * AMX_ROWS if self.unit == "amx" else LINES
        down, across = -(-m // packed_matmul.TALLEST), -(-n // packed_matmul.WIDEST)
        while (pieces := count * down * across) % pool.count and pieces < 4 * pool.count:
            if across < panels and n / across > m / down:
                across += 1
            else:
                down += 1
        tile, by_rows = (-(-m // (down * lines)) * lines, -(-panels // across)), (*map(is_row_major, problem[1:3]),)
        has_words = {"fma": problem.a.dtype is dtypes.float32, "bf16 dot": k % 2 == 0, "amx": False}[self.unit]
        is_narrow = self.unit == "fma" and problem.a.strides[-1] <= _NARROW
        options = {"by_rows": by_rows, "unit": self.unit, "in_place": (by_rows[0] or is_narrow) and has_words}
        return packed_matmul.packed_tiles, tile, options


class PackedBfloat16(_Packed):
    name = "packed bf16 dot matmul"
    unit: Unit = "bf16 dot"

    def supports(self, problem: Matmul) -> bool:
        is_typed = problem.a.dtype is problem.b.dtype is dtypes.bfloat16
        return is_typed and super().supports(problem) and llvm.multiplies_bfloat16()

    def pays(self, problem: Matmul) -> bool:
        return _is_square_enough(problem) and problem.work >= _LEAST_PACKED_WORK


class PackedAmx(PackedBfloat16):
    name, unit = "packed AMX matmul", "amx"

    def supports(self, problem: Matmul) -> bool:
        return super().supports(problem) and amx.is_usable()


class _Blas(_InTiles):
    name = "BLAS matmul"

    def pays(self, problem: Matmul) -> bool:
        """With two or three columns, dot products are faster only if they are long and contiguous."""
        _, m, n, k = problem.sizes
        has_long_dots = problem.a.strides[-1] == problem.b.strides[-2] == 1 and k >= 64
        return _is_square_enough(problem) or (n <= GEMV_ROWS < m and m * k >= 1024 and not has_long_dots)

    def supports(self, problem: Matmul) -> bool:
        is_wide = problem.a.dtype is problem.b.dtype and problem.a.dtype.itemsize >= 4
        return is_wide and suits_gemm(problem.a) and suits_gemm(problem.b) and _is_for_blas(problem)

    def kernel(self, problem: Matmul) -> tuple[Callable[..., None], tuple[int, int], dict[str, Any]]:
        """The fewest and squarest tiles that keep every thread equally busy, since each call copies its operands."""
        (count, m, n, _), threads = problem.sizes, pool.count if problem.work > 1 << 19 else 1
        pieces = next(at for at in range(1, threads + 1) if count * at % threads == 0 or count * at >= 4 * threads)
        divisors = (down for down in range(1, pieces + 1) if pieces % down == 0)
        down = min(divisors, key=lambda down: m / down + n * down / pieces)
        return blas_matmul.blas_tiles, (-(-m // (down * 8)) * 8, -(-n * down // (pieces * 8)) * 8), {}


PACKED, BLAS = _Packed(), _Blas()


def multiply_into(out: Tensor, a: Tensor, b: Tensor, **accumulates: Any) -> None:
    """For float32 that suits BLAS. `out` may be part of a larger result."""
    problem = Matmul(out._layout, a._layout, b._layout)
    kernel, tile, options = (PACKED if PACKED.pays(problem) else BLAS).kernel(problem)
    fusion.launch(kernel, [out], a, b, *tile, batch=out.ndim - 2, work=problem.work // 16, **options, **accumulates)


class SplitK(Composed):
    """For a small result of long sums, as a narrow layer's gradient is. Tiles of it would each pack an operand."""

    name = "split-K matmul"

    def supports(self, problem: Matmul) -> bool:
        is_typed = problem.a.dtype is problem.b.dtype is problem.out.dtype is dtypes.float32
        return is_typed and len(problem.out.shape) == 2 and problem.sizes[3] >= pool.count

    def pays(self, problem: Matmul) -> bool:
        _, m, n, k = problem.sizes
        is_long = k >= 16 * pool.count * max(m, n) and problem.work >= _LEAST_SPLIT_WORK
        return is_long and pool.count > 1 and min(m, n) >= 8 and m * n <= 128 * 128

    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor:
        parts, rest, dtype = pool.count, len(b) % pool.count, problem.out.dtype
        a, b = fusion.stored(a), fusion.stored(b)
        sums = multiply(
            a[:, rest:].unflatten(1, (parts, -1)).transpose(0, 1), b[rest:].unflatten(0, (parts, -1)), dtype
        )
        total = reduced("sum", sums, (0,), dtype, keepdim=False)
        return total.add_(multiply(a[:, :rest], b[:rest], dtype)) if rest else total


class Repacking(Composed):
    """Copies an operand that is neither row-major nor column-major."""

    name = "repacking matmul"
    pays = staticmethod(_is_square_enough)

    def supports(self, problem: Matmul) -> bool:
        return not (suits_gemm(problem.a) and suits_gemm(problem.b)) and _is_for_blas(problem)

    def workspace(self, problem: Matmul) -> int:
        return sum(each.numel * each.dtype.itemsize for each in (problem.a, problem.b) if not suits_gemm(each))

    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor:
        return multiply(for_gemm(a), for_gemm(b), problem.out.dtype)


class Widening(Composed):
    """Half precision as float32, some columns of `b` at a time."""

    name = "widening matmul"
    pays = staticmethod(_is_square_enough)

    def _pieces(self, problem: Matmul) -> int:
        return max(min(problem.b.numel // _WIDENED_VALUES, problem.b.shape[-1] // 256), 1)

    def supports(self, problem: Matmul) -> bool:
        return problem.b.dtype.itemsize < 4 and _is_for_blas(problem)

    def workspace(self, problem: Matmul) -> int:
        return 4 * (problem.a.numel + problem.out.numel + 2 * math.ceil(problem.b.numel / self._pieces(problem)))

    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor:
        wide, a = empty(problem.out.shape, dtypes.float32, a.device), for_gemm(a.float())
        pieces = self._pieces(problem)
        for target, columns in zip(wide.tensor_split(pieces, -1), b.tensor_split(pieces, -1), strict=True):
            multiply_into(target, a, for_gemm(columns.float()))
        return wide.to(problem.out.dtype)
