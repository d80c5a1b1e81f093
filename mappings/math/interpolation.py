"""The weights of linear and cubic interpolation, for arrays, tensors or single values."""

from typing import Any


def keys_cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' cubic kernel, for distances up to 1 and for those from 1 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def neighbour_weights(fraction: Any, cubic: bool) -> dict[int, Any]:
    """Weights by offset from the whole coordinate below."""
    if not cubic:
        return {0: 1 - fraction, 1: fraction}
    return {
        offset: keys_cubic(offset - fraction if offset > 0 else fraction - offset, -0.75)[offset in (-1, 2)]
        for offset in (-1, 0, 1, 2)
    }


def neighbour_slopes(fraction: Any, cubic: bool) -> list[Any]:
    """The derivatives of `neighbour_weights`, in their order."""
    if not cubic:
        return [-1.0, 1.0]
    rest = 1 - fraction
    (near, far), (next_near, next_far) = (
        ((3.75 * distance - 4.5) * distance, (3 - 2.25 * distance) * distance - 0.75) for distance in (fraction, rest)
    )
    return [far, near, -next_near, -next_far]
