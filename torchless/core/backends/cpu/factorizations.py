"""LAPACK's routines for Cholesky, LU, QR and triangular systems, as kernels on our own threads.

They are recursive (Gustavson, 1997; Toledo, 1997), so that matrix products do most of the work. The recursion is
unrolled once for each problem, into a list of launches. Every launch covers the whole batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start_on_parts
from torchless.core.lazy.observing import observers
from torchless.core.routes.candidate import Candidate
from torchless.core.routes.problems import Route, Routine
from torchless.core.tensor import Tensor, uninitialised
from torchless.core.tensor.layout import Layout, by_columns_layout, strided
from torchless.engine.backends.cpu.cpu_device import pool
from torchless.engine.runtime.device import Launch
from torchless.mappings.kernels.cpu import block_updates, factor_panels
from torchless.mappings.kernels.cpu.register_tiles import LINES

_PANEL = 32  # columns that are factorised without blocking
_SMALL = 64  # rows of a matrix that is one panel
_FEW_SIDES = 4  # right sides that are solved one by one


@dataclass(slots=True)
class _Block:
    """Part of an operand or a workspace, which are numbered together."""

    operand: int
    layout: Layout
    offset: int = 0

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.layout.shape[-2:]

    @property
    def transposed(self) -> _Block:
        layout = self.layout
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (layout.shape, layout.strides))
        return _Block(self.operand, strided(shape, strides, layout.dtype, layout.device), self.offset)

    def __getitem__(self, cuts: Any) -> _Block:
        """Slices of the last dimensions."""
        layout, shape, offset = self.layout, list(self.layout.shape), self.offset
        for dim, cut in enumerate(reversed(cuts if isinstance(cuts, tuple) else (cuts,)), 1):
            kept = range(shape[-dim])[cut]
            shape[-dim], offset = len(kept), offset + kept.start * layout.strides[-dim]
        return _Block(self.operand, strided(tuple(shape), layout.strides, layout.dtype, layout.device), offset)


def _half(size: int, multiple: int) -> int:
    return -(-size // (2 * multiple)) * multiple


def _reflections_together(steps: int) -> int:
    return _PANEL * (1 if steps <= 256 else 2 if steps <= 1024 else 4)


class _Schedule:
    """The launches for one problem. The methods without an underscore are the routines, named after LAPACK's."""

    def __init__(self, problem: Routine) -> None:
        self._out, self._batch = problem.out, problem.out.shape[:-2]
        self._operands = [_Block(at, layout) for at, layout in enumerate((problem.out, *problem.others))]
        self._workspaces: dict[str, Layout] = {}
        self._launches: list[tuple[Launch, list[tuple[int, Layout, int]], list[int]]] = []
        getattr(self, problem.name)(*self._operands, *problem.options)

    def run(self, *tensors: Tensor) -> Tensor:
        if self._workspaces:
            tensors += tuple(map(uninitialised, self._workspaces.values()))
        for plan, parts, also_written in self._launches:
            for at in also_written if observers else ():  # a recording takes only the first for written
                fusion.writable(tensors[at]._storage)
            start_on_parts(plan, tensors, parts)
        return tensors[0]

    def _launch(self, kernel: Callable[..., None], *inputs: Any, work: int, outputs: int = 1, **options: Any) -> None:
        """`work` is for one matrix. Blocks of one matrix may be both outputs and inputs, if they do not overlap."""
        blocks = [each for each in inputs if isinstance(each, _Block)]
        if all(block.layout.numel for block in blocks):
            entries = (each.layout if isinstance(each, _Block) else int(each) for each in inputs)
            work = math.prod(self._batch) * (work + 256)
            plan = fusion.stored_plan(kernel, *entries, batch=len(self._batch), work=work, **options)
            assert plan is not None
            parts = [(block.operand, block.layout, block.offset) for block in blocks]
            self._launches.append((plan, parts, [block.operand for block in blocks[1:outputs]]))

    def _workspace(self, purpose: str, rows: int, columns: int) -> _Block:
        """Those of one purpose share their memory."""
        layout = by_columns_layout((*self._batch, rows, columns), self._out.dtype, self._out.device)
        self._workspaces[purpose] = max(self._workspaces.get(purpose, layout), layout, key=lambda each: each.numel)
        return _Block(len(self._operands) + list(self._workspaces).index(purpose), layout)

    def _multiply(
        self,
        out: _Block,
        left: _Block,
        right: _Block,
        *,
        subtracts: bool = True,
        lower: bool = False,
        conjugate: str = "",
    ) -> None:
        (rows, columns), count = out.sizes, math.prod(self._batch)
        if not rows * columns:
            return
        work = rows * columns * left.sizes[1] // 8
        down = -(-rows * self._out.dtype.itemsize // block_updates.TALLEST_BYTES)
        height = -(-rows // (down * 16)) * 16
        across = -(-columns // (96 if lower else 384))
        while work * count > 1 << 15 and (pieces := count * down * across) % pool.count and pieces < 4 * pool.count:
            across += 1
        breadth = -(-columns // (across * LINES)) * LINES
        conjugates = tuple(self._out.dtype.is_complex and conjugate == side for side in ("left", "right"))
        sizes = height, breadth, lower, subtracts
        self._launch(block_updates.multiply_block, out, left, right, *sizes, work=work, conjugates=conjugates)

    def _substitute(self, sides: _Block, matrix: _Block, upper: bool, unit: bool, conjugates: bool = False) -> None:
        options = {"work": sides.sizes[1] * sides.sizes[0] ** 2 // 4, "conjugates": conjugates}
        self._launch(block_updates.substitute_strips, sides, matrix, upper, unit, **options)

    def trsm(self, sides: _Block, matrix: _Block, upper: bool, unit: bool) -> None:
        size, count = sides.sizes
        if count <= _FEW_SIDES:
            return self._launch(block_updates.substitute_columns, sides, matrix, upper, unit, work=count * size**2 // 2)
        if size <= block_updates.LARGEST_TRIANGLE:
            return self._substitute(sides, matrix, upper, unit)
        middle = _half(size, _PANEL)
        first, second = (slice(middle, None), slice(middle)) if upper else (slice(middle), slice(middle, None))
        self.trsm(sides[first, :], matrix[first, first], upper, unit)
        if sides.layout.strides[-2] == 1:
            self._multiply(sides[second, :], matrix[second, first], sides[first, :])
        else:
            self._multiply(sides[second, :].transposed, sides[first, :].transposed, matrix[second, first].transposed)
        return self.trsm(sides[second, :], matrix[second, second], upper, unit)

    def potrf(self, matrix: _Block, info: _Block, first: int = 0) -> None:
        """`matrix` has the columns from `first` on that are still to be factorised, with all their rows."""
        count = matrix.sizes[1]
        if count <= _PANEL or matrix.sizes[0] <= _SMALL:
            end = first + count
            self._launch(factor_panels.cholesky_panel, matrix[:end, :], info, first, work=count**3 // 2, outputs=2)
            below = matrix[end:, :].transposed
            return self._substitute(below, matrix[first:end, :], False, False, self._out.dtype.is_complex)
        half = _half(count, _PANEL)
        self.potrf(matrix[:, :half], info, first)
        known, rest = matrix[first + half :, :half], matrix[first + half :, half:]
        self._multiply(rest, known, known[: count - half, :].transposed, lower=True, conjugate="right")
        return self.potrf(matrix[:, half:], info, first + half)

    def laswp(self, matrix: _Block, pivots: _Block, first: int = 0) -> None:
        self._launch(factor_panels.swap_rows, matrix, pivots, first, work=matrix.sizes[1] * pivots.layout.shape[-1] * 8)

    def getrf(self, matrix: _Block, pivots: _Block, info: _Block, pivot: bool, first: int = 0) -> None:
        """`matrix` is as in `potrf`."""
        rows, count = matrix.sizes
        if count <= min(_SMALL if rows <= _SMALL else _PANEL, rows - first):
            operands = matrix[first:, :], pivots[first : first + count], info, first
            work = (rows - first) * count**2
            return self._launch(factor_panels.lu_panel, *operands, work=work, outputs=3, pivot=pivot)
        half = rows if count > rows else _half(count, _PANEL)
        left, right, middle = matrix[:, :half], matrix[:, half:], first + half
        self.getrf(left, pivots, info, pivot, first)
        self.laswp(right, pivots[first:middle], first)
        self.trsm(right[first:middle, :], left[first:middle, :], False, True)
        if middle < rows:
            self._multiply(right[middle:, :], left[middle:, :], right[first:middle, :])
            self.getrf(right, pivots, info, pivot, middle)
            self.laswp(left, pivots[middle : first + count], middle)
        return None

    def getrs(self, sides: _Block, factors: _Block, pivots: _Block) -> None:
        self.laswp(sides, pivots)
        self.trsm(sides, factors, False, True)
        self.trsm(sides, factors, True, False)

    def gesv(self, matrix: _Block, pivots: _Block, info: _Block, sides: _Block) -> None:
        self.getrf(matrix, pivots, info, True)
        self.getrs(sides, matrix, pivots)

    def getrf_diagonal(self, matrix: _Block, pivots: _Block, info: _Block, out: _Block) -> None:
        self.getrf(matrix, pivots, info, True)
        self._launch(factor_panels.signed_diagonal, out, matrix, pivots, work=matrix.sizes[0])

    def lu_unpack(self, P: _Block, L: _Block, U: _Block, factors: _Block, pivots: _Block) -> None:
        self._unit_lower(P.transposed)
        self.laswp(P.transposed, pivots)
        self._unit_lower(L, factors[:, : L.sizes[1]])
        self._upper(U, factors)

    def _unit_lower(self, out: _Block, *packed: _Block) -> None:
        self._launch(factor_panels.unit_lower, out, *packed, work=math.prod(out.sizes))

    def _upper(self, out: _Block, packed: _Block) -> None:
        rows, columns = out.sizes
        self._launch(factor_panels.upper_triangle, out, packed[:rows, :columns], work=rows * columns)

    def getri(self, matrix: _Block, pivots: _Block, info: _Block, inverse: _Block) -> None:
        self._unit_lower(inverse)
        self.gesv(matrix, pivots, info, inverse)

    def trtri(self, inverse: _Block, upper: _Block) -> None:
        self._unit_lower(inverse)
        self.trsm(inverse, upper, True, False)

    def _reflect(self, target: _Block, packed: _Block, taus: _Block, adjoint: bool) -> None:
        """Multiplies `target` by the product of some reflections, or by its adjoint.

        That is I - V T V^H, where T is the inverse of V^H V's upper triangle with 1 / tau on its diagonal
        (Puglisi, 1992).
        """
        (height, count), breadth = packed.sizes, target.sizes[1]
        vectors, overlaps = self._workspace("vectors", height, count), self._workspace("overlaps", count, count)
        weights = self._workspace("weights", count, breadth)
        self._unit_lower(vectors, packed)
        self._multiply(overlaps, vectors.transposed, vectors, subtracts=False, conjugate="left")
        conjugates = adjoint and self._out.dtype.is_complex
        self._launch(factor_panels.invert_taus, overlaps, taus, work=count, conjugates=conjugates)
        self._multiply(weights, vectors.transposed, target, subtracts=False, conjugate="left")
        self.trsm(weights, overlaps, not adjoint, False)
        self._multiply(target, vectors, weights)

    def geqrf(self, matrix: _Block, taus: _Block, step: int = 0) -> None:
        """Columns beyond the number of `taus` are only multiplied by Q's adjoint."""
        (rows, columns), steps = matrix.sizes, taus.layout.shape[-1]
        if columns <= _PANEL:
            return self._launch(factor_panels.qr_panel, matrix, taus, work=rows * columns * steps, outputs=2)
        step = step or _reflections_together(steps)
        for first in range(0, steps, step):
            end = min(first + step, steps)
            self.geqrf(panel := matrix[first:, first:end], taus[first:end], step // 2)
            if end < columns:
                self._reflect(matrix[first:, end:], panel, taus[first:end], True)
        return None

    def orgqr(self, out: _Block, packed: _Block, taus: _Block) -> None:
        (rows, columns), steps = out.sizes, taus.layout.shape[-1]
        if 0 < steps <= _PANEL and min(rows // 8, steps) <= 8:
            return self._launch(factor_panels.reflect_identity, out, packed, taus, work=rows * columns * steps)
        self._unit_lower(out)
        for first in reversed(range(0, steps, step := _reflections_together(steps))):
            end = min(first + step, steps)
            self._reflect(out[first:, first:], packed[first:, first:end], taus[first:end], False)
        return None

    def qr(self, matrix: _Block, taus: _Block, R: _Block, Q: _Block | None = None) -> None:
        self.geqrf(matrix, taus)
        self._upper(R, matrix)
        if Q is not None:
            self.orgqr(Q, matrix, taus)


class Blocked(Candidate[Routine]):
    name, kind = "blocked factorisations", "routine"

    def build(self, problem: Routine) -> Route:
        return _Schedule(problem).run
