"""What numpy's LAPACK interface leaves out: LU and LDL factors, and which matrix of a batch failed and where."""

from __future__ import annotations

import numpy as np

_PANEL = 32


def _size(values: np.ndarray) -> np.ndarray:
    """By which LAPACK chooses pivots."""
    return abs(values.real) + abs(values.imag)


def lu_factor(matrices: np.ndarray, pivot: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As getrf: both factors in one array, the row swaps, and the first zero pivot, the last two counted from 1."""
    *batch, rows, columns = matrices.shape
    count, steps = int(np.prod(batch)), min(rows, columns)
    work, each = matrices.reshape(count, rows, columns).copy(), np.arange(count)
    swaps = np.empty((count, steps), np.int32)
    for start in range(0, steps, _PANEL):
        end = min(start + _PANEL, steps)
        for at in range(start, end):
            candidates = work[:, at : rows if pivot else at + 1, at]
            swaps[:, at] = chosen = at + np.argmax(_size(candidates), axis=1)
            work[each, at], work[each, chosen] = work[each, chosen], work[each, at]
            leading = work[:, at, at, None]
            work[:, at + 1 :, at] /= np.where(leading == 0, 1, leading)
            work[:, at + 1 :, at + 1 : end] -= work[:, at + 1 :, at, None] * work[:, None, at, at + 1 : end]
        for at in range(start, end):
            work[:, at + 1 : end, end:] -= work[:, at + 1 : end, at, None] * work[:, None, at, end:]
        work[:, end:, end:] -= work[:, end:, start:end] @ work[:, start:end, end:]
    return work.reshape(matrices.shape), swaps + 1, _first(np.diagonal(work, 0, 1, 2) == 0).reshape(batch)


def _first(flags: np.ndarray) -> np.ndarray:
    """The position of the first true value in each row, counted from 1, or 0."""
    return np.argmax(np.concatenate([np.zeros((*flags.shape[:-1], 1), bool), flags], axis=-1), axis=-1)


def row_order(swaps: np.ndarray, rows: int) -> np.ndarray:
    """The original position of each row after `lu_factor`'s swaps."""
    if swaps.size and not 1 <= swaps.min() <= swaps.max() <= rows:
        raise RuntimeError(f"pivots must be between 1 and the number of rows, {rows}")
    order = np.tile(np.arange(rows), (*swaps.shape[:-1], 1))
    for at in range(swaps.shape[-1]):
        chosen, displaced = swaps[..., at, None] - 1, order[..., at, None].copy()
        order[..., at, None] = np.take_along_axis(order, chosen, -1)
        np.put_along_axis(order, chosen, displaced, -1)
    return order


def solve(matrices: np.ndarray, right_sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The solutions, NaN for a singular matrix, and each matrix's first zero pivot."""
    if right_sides.ndim < matrices.ndim:  # or numpy 1 could take them for vectors
        right_sides = np.expand_dims(right_sides, tuple(range(matrices.ndim - right_sides.ndim)))
    try:
        return np.linalg.solve(matrices, right_sides), np.zeros(matrices.shape[:-2], np.int32)
    except np.linalg.LinAlgError:
        singular = np.linalg.slogdet(matrices)[0] == 0
    # Rounding may hide from our elimination a zero that LAPACK's met; the smallest pivot stands for it.
    position = 1 + np.argmin(abs(np.diagonal(lu_factor(matrices)[0], 0, -2, -1)), axis=-1)
    each = singular[..., None, None]
    solutions = np.linalg.solve(np.where(each, np.eye(matrices.shape[-1]), matrices), right_sides)
    return np.where(each, np.nan, solutions), np.where(singular, position, 0)


def _cholesky_or_none(matrices: np.ndarray) -> np.ndarray | None:
    try:
        factors = np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return None
    return None if np.isnan(factors).any() else factors


def cholesky(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lower factors, and the order of each matrix's first leading minor that is not positive-definite."""
    orders = np.zeros(matrices.shape[:-2], np.int32)
    if (factors := _cholesky_or_none(matrices)) is not None:
        return factors, orders
    factors, size = np.tril(matrices), matrices.shape[-1]
    for at in np.ndindex(orders.shape):
        good, bad = 0, size + 1
        while bad - good > 1:
            middle = (good + bad) // 2
            if (leading := _cholesky_or_none(matrices[at][:middle, :middle])) is None:
                bad = middle
            else:
                good, factors[at][:middle, :middle] = middle, leading
        orders[at] = 0 if good == size else bad
    return factors, orders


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
            values[block] = solve(_from_lower(packed[block, block], hermitian), values[block])[0]
            steps.append((block, swapped))
        for block, swapped in reversed(steps):
            values[block] -= _mirror(packed[block.stop :, block], hermitian) @ values[block.stop :]
            values[swapped] = values[swapped[::-1]]
    return solutions
