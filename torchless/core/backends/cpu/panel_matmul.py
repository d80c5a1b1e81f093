"""Many rows times a transposed matrix, such as a layer's weight. The rows are packed, and the weight is not."""

from __future__ import annotations

from torchless.core.lazy import fusion
from torchless.core.lazy.observing import is_taping
from torchless.core.primitives.padding import padded
from torchless.core.primitives.pointwise import copied
from torchless.core.routes.candidate import Candidate, Direct
from torchless.core.routes.problems import Matmul, Route
from torchless.core.tensor import Tensor, dtypes, empty, uninitialised, viewed, wrap
from torchless.core.tensor.layout import Layout, packed, strided
from torchless.core.tensor.shape_caches import shape_cache
from torchless.engine.backends.cpu import amx
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.cpu import panel_matmul
from torchless.mappings.kernels.cpu.register_tiles import AMX_ROWS, Unit, panel_width

_FEWEST_COLUMNS = 96
_MOST_ROWS_WITH_AVX2 = 768  # whose panels are narrow. With more rows, BLAS earns back its copy of the weight
_PANEL_BYTES, _FEWEST_ROWS_OF_A_PIECE = 2 << 20, 512  # at a time; rows that make up for reading the weight again


def beats_blas(rows: int) -> bool:
    """Not on Arm, where panels have not been timed, and where Apple's BLAS has a matrix unit."""
    return llvm.vector_lanes() == 16 or (llvm.vector_lanes() == 8 and rows <= _MOST_ROWS_WITH_AVX2)


def _staged_steps(unit: Unit) -> int:
    """How much of k is taken at a time: as much of a panel as stays in L2."""
    if unit == "fma" and llvm.vector_lanes() == 16 and not llvm.multiplies_bfloat16():
        return 128  # or in L1, on older Xeons, whose L2 cannot keep their multipliers busy
    return 1024 if llvm.vector_lanes() == 8 else 512


def _in_words(matrix: Tensor, layout: Layout) -> Tensor:
    """An (n, k) matrix of that layout as 32-bit words, each of which holds one or more neighbours in k."""
    (n, k), per_word = layout.shape, 4 // layout.dtype.itemsize
    if matrix._offset % per_word:
        whole = packed(layout.shape, layout.dtype, layout.device)
        return _in_words(copied(viewed(matrix, layout), whole), whole)
    words = strided((n, k // per_word), (layout.strides[0] // per_word, 1), dtypes.float32, layout.device)
    return wrap(fusion.stored(matrix)._storage, words, matrix._offset // per_word)


@shape_cache
def _arrangement(matrix: Layout) -> tuple[Layout, Layout]:
    """The panels' memory, and their part of it."""
    (m, k), lanes = matrix.shape, llvm.vector_lanes()
    steps, width = k * matrix.dtype.itemsize // 4, panel_width(lanes)
    count, room = -(-m // width), -(-steps // lanes) * lanes  # steps are written a whole square at a time
    whole = packed((count, room, width), dtypes.float32, matrix.device)
    return whole, strided((count, steps, width), whole.strides, dtypes.float32, matrix.device)


def in_panels(matrix: Tensor) -> Tensor:
    whole, arranged = _arrangement(matrix._layout)
    panels = wrap(uninitialised(whole)._storage, arranged)
    fusion.launch(panel_matmul.into_panels, [panels], matrix)
    return panels


def multiply_into(unit: Unit, out: Tensor, panels: Tensor, weight: Tensor, layout: Layout, *bias: Tensor) -> None:
    """`layout` is the weight's, as (n, k)."""
    operands, work = (panels, _in_words(weight, layout), *bias), out._layout.numel * layout.shape[1] // 16
    fusion.launch(panel_matmul.by_panels, [out], *operands, work=work, unit=unit, staged=_staged_steps(unit))


class _Panels(Candidate[Matmul]):
    kind, fuses_bias = "matmul", True
    unit: Unit
    dtype = dtypes.bfloat16
    fewest_rows, shortest_k = 33, 64  # that make up for packing the rows and for transposing the result

    def supports(self, problem: Matmul) -> bool:
        out, a, b, bias, _ = problem
        is_linear = len(a.shape) == 2 and a.strides[1] == b.strides[0] == 1
        fills_words = not (a.shape[-1] * a.dtype.itemsize % 4 or b.strides[-1] * b.dtype.itemsize % 4)
        is_typed = a.dtype is b.dtype is self.dtype
        return is_linear and is_typed and fills_words and (bias is None or bias.shape == out.shape[1:])

    def pays(self, problem: Matmul) -> bool:
        _, m, n, k = problem.sizes
        return m >= self.fewest_rows and n >= _FEWEST_COLUMNS and k >= self.shortest_k

    def _piece_rows(self, a: Layout) -> int:
        pieces = max(min(-(-a.nbytes // _PANEL_BYTES), a.shape[0] // _FEWEST_ROWS_OF_A_PIECE), 1)
        return -(-a.shape[0] // (pieces * 64)) * 64

    def workspace(self, problem: Matmul) -> int:
        return _arrangement(problem.a)[0].nbytes

    def build(self, problem: Matmul) -> Route:
        out, left, right, *_ = problem
        weight = strided(right.shape[::-1], right.strides[::-1], right.dtype, right.device)
        unit, height = self.unit, self._piece_rows(left)

        def run(a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
            a, bias, result = viewed(a, left), tuple(map(fusion.stored, bias)), uninitialised(out)
            if height >= left.shape[0] or is_taping():  # a recording fuses an epilogue only to a matmul that is whole
                multiply_into(unit, result, in_panels(a), b, weight, *bias)
                return result
            for target, piece in zip(result.split(height), a.split(height), strict=True):
                fusion.may_fold_again(a._storage)
                multiply_into(unit, target, in_panels(piece), b, weight, *bias)
            return result

        return run


class Float32(_Panels):
    name, unit, dtype, shortest_k = "panel matmul", "fma", dtypes.float32, 128

    def pays(self, problem: Matmul) -> bool:
        return beats_blas(problem.a.shape[0]) and super().pays(problem)


class Bfloat16Dot(_Panels):
    name = "bf16 dot matmul"
    unit: Unit = "bf16 dot"

    def supports(self, problem: Matmul) -> bool:
        return super().supports(problem) and llvm.multiplies_bfloat16()


class Amx(Bfloat16Dot):
    name, unit, fewest_rows = "AMX matmul", "amx", 5

    def supports(self, problem: Matmul) -> bool:
        side = 2 * AMX_ROWS
        return super().supports(problem) and not any(size % side for size in problem.b.shape) and amx.is_usable()


class Int8Dot(Direct[Matmul]):
    """By x86's VNNI or Arm's `sdot`."""

    name, kind = "int8 dot matmul", "int8 matmul"

    def supports(self, problem: Matmul) -> bool:
        return len(problem.a.shape) == 2 and llvm.multiplies_bytes()

    def pays(self, problem: Matmul) -> bool:
        return problem.b.strides[0] == 1 or problem.a.shape[0] > 8  # or transposing the weight costs more

    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor:
        (m, k), native = problem.a.shape, dtypes.uint8 if llvm.IS_X86 else dtypes.int8
        a, weight, spare, is_shifted = viewed(a, problem.a), viewed(b, problem.b).t(), -k % 4, a.dtype is not native
        if spare or weight.stride(1) != 1 or weight.stride(0) % 4:
            weight = padded(weight, (0,), (spare,))
        if spare or is_shifted:
            a = padded(a, (0, 0), (int(is_shifted), spare))
        if is_shifted:  # by 128, to the other signedness. The added row of zeros shows what that adds to each column
            a = (a.view(dtypes.uint8) ^ 128).to(native)
        result = empty((len(a), len(weight)), dtypes.int32, a.device)
        multiply_into("int8 dot", result, in_panels(a), weight, weight._layout)
        return result[:m] - result[m:] if is_shifted else result
