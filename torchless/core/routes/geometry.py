"""How a convolution's window moves over its input."""

from __future__ import annotations

from typing import NamedTuple

from torchless.core.tensor.layout import Shape


class Geometry(NamedTuple):
    stride: Shape
    before: Shape  # padding, which may be negative
    after: Shape
    dilation: Shape
    groups: int

    def output_shape(self, sizes: Shape, kernel: Shape) -> Shape:
        terms = zip(sizes, kernel, *self[:4], strict=True)
        return tuple(
            (size + before + after - gap * (taps - 1) - 1) // step + 1 for size, taps, step, before, after, gap in terms
        )
