"""What numpy's LAPACK interface leaves out: LU factors, and which matrix of a batch failed and where."""

import numpy as np

_PANEL = 32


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
            swaps[:, at] = chosen = at + np.argmax(abs(candidates.real) + abs(candidates.imag), axis=1)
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
