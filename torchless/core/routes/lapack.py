"""What numpy's LAPACK interface leaves out: single precision, and LDL factors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

_SMALLEST_IN_SINGLE = 32  # rows and columns. Double precision costs a smaller matrix little more


def _in_own_precision(gufunc: str, public: Callable[..., Any], matrices: np.ndarray, **options: Any) -> Any:
    """`numpy.linalg` widens its operands, which doubles the time. The loops behind it are private, and need not.

    The public function serves where this release has no such loop, or where that did not converge.
    """
    loop = getattr(getattr(np.linalg, "_umath_linalg", None), gufunc, None)
    if loop is not None and matrices.dtype.char in "fF" and min(matrices.shape[-2:]) >= _SMALLEST_IN_SINGLE:
        with contextlib.suppress(FloatingPointError), np.errstate(invalid="raise"):
            return loop(matrices)
    return public(matrices, **options)


def svd(matrices: np.ndarray, full: bool = False, vectors: bool = True) -> Any:
    gufunc = ("svd_f" if full else "svd_s") if vectors else "svd"
    return _in_own_precision(gufunc, np.linalg.svd, matrices, full_matrices=full, compute_uv=vectors)


def eigh(matrices: np.ndarray, UPLO: str, vectors: bool = True) -> Any:
    public = np.linalg.eigh if vectors else np.linalg.eigvalsh
    return _in_own_precision(f"{public.__name__}_{'lo' if UPLO == 'L' else 'up'}", public, matrices, UPLO=UPLO)


def _size(values: np.ndarray) -> np.ndarray:
    """By which LAPACK chooses pivots."""
    return abs(values.real) + abs(values.imag)


def _first(flags: np.ndarray) -> np.ndarray:
    """The position of the first true value in each row, counted from 1, or 0."""
    return np.argmax(np.concatenate([np.zeros((*flags.shape[:-1], 1), bool), flags], axis=-1), axis=-1)


def _solve_block(block: np.ndarray, right_sides: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(block, right_sides)
    except np.linalg.LinAlgError:
        return np.full_like(right_sides, np.nan)


def _mirror(matrix: np.ndarray, hermitian: bool) -> np.ndarray:
    return matrix.T.conj() if hermitian else matrix.T


def _from_lower(matrix: np.ndarray, hermitian: bool) -> np.ndarray:
    below, diagonal = np.tril(matrix, -1), np.diag(matrix.diagonal())
    return below + _mirror(below, hermitian) + (diagonal.real if hermitian else diagonal)


def _symmetric_pivot(matrix: np.ndarray) -> tuple[int, int]:
    """Bunch and Kaufman's choice: the size of the next block, and the row to swap with its last."""
    enough, sizes = (1 + 17**0.5) / 8, _size(matrix)
    if len(matrix) == 1:
        return 1, 0
    row = 1 + int(np.argmax(sizes[1:, 0]))
    in_column, in_row = sizes[row, 0], np.delete(sizes[row], row).max()
    if sizes[0, 0] >= enough * in_column or sizes[0, 0] >= enough * in_column * (in_column / in_row):
        return 1, 0
    return 1 if sizes[row, row] >= enough * in_row else 2, row


def ldl_factor(matrices: np.ndarray, hermitian: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As sytrf and hetrf for the lower triangle. A block of two rows has its swap twice, negated."""
    factors, swaps = np.empty_like(matrices), np.empty(matrices.shape[:-1], np.int32)
    for at in np.ndindex(matrices.shape[:-2]):
        work, start = _from_lower(matrices[at], hermitian), 0
        while start < len(work):
            rest = work[start:, start:]
            size, row = _symmetric_pivot(rest)
            rest[[size - 1, row]] = rest[[row, size - 1]]
            rest[:, [size - 1, row]] = rest[:, [row, size - 1]]
            if size == 2 or rest[0, 0] != 0:
                rest[size:, :size] = rest[size:, :size] @ np.linalg.inv(rest[:size, :size])
                rest[size:, size:] -= rest[size:, :size] @ rest[:size, size:]
            swaps[at][start : start + size] = (start + row + 1) * (1 if size == 1 else -1)
            start += size
        factors[at] = np.tril(work)
    return factors, swaps, _first((np.diagonal(factors, 0, -2, -1) == 0) & (swaps > 0))


def ldl_solve(factors: np.ndarray, swaps: np.ndarray, right_sides: np.ndarray, hermitian: bool) -> np.ndarray:
    """For the results of `ldl_factor`, and right sides with the same batch dimensions."""
    if swaps.size and not 1 <= abs(swaps).min() <= abs(swaps).max() <= swaps.shape[-1]:
        raise RuntimeError("pivots must be those that torch.linalg.ldl_factor returned")
    solutions = right_sides.copy()
    for at in np.ndindex(factors.shape[:-2]):
        packed, values, steps, end = factors[at], solutions[at], [], 0
        while (start := end) < len(packed):
            end = start + (1 if swaps[at][start] > 0 else 2)
            block, swapped = slice(start, end), [end - 1, abs(swaps[at][start]) - 1]
            values[swapped] = values[swapped[::-1]]
            values[end:] -= packed[end:, block] @ values[block]
            values[block] = _solve_block(_from_lower(packed[block, block], hermitian), values[block])
            steps.append((block, swapped))
        for block, swapped in reversed(steps):
            values[block] -= _mirror(packed[block.stop :, block], hermitian) @ values[block.stop :]
            values[swapped] = values[swapped[::-1]]
    return solutions
