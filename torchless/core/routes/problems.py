"""What a heavy op asks of a device, in layouts alone. Each problem says which tensors its route takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torchless.core.lazy.fusion import Number
from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.layout import Layout, Shape
from torchless.mappings.kernels.common.scoring import Variant

Route = Callable[..., Tensor]
"""Solves one problem. Autograd is not told."""


class Blocks(NamedTuple):
    """A quantised matrix whose elementwise unpacking is still pending, as `lazy.blocking` finds it."""

    view: Layout  # the matrix, with its dimensions split into blocks
    leading: int  # how many of those make its first dimension
    sources: tuple[Layout, ...]  # the packed values and scales, in that shape


class Matmul(NamedTuple):
    """(*batch, m, k) times (*batch, k, n), plus a bias that broadcasts. `out` is contiguous.

    The route takes `a`, `b` and any bias, and uses only their storages and offsets.
    """

    out: Layout
    a: Layout
    b: Layout
    bias: Layout | None = None
    blocks: Blocks | None = None  # of `b`

    @property
    def kind(self) -> str:
        if self.b.dtype.is_floating_point and self.b.dtype.itemsize == 1 and self.out.dtype is dtypes.float32:
            return "float8 matmul"
        is_int8 = self.b.dtype is dtypes.int8 and self.out.dtype is dtypes.int32
        return "quantised matmul" if self.blocks else "int8 matmul" if is_int8 else "matmul"

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The number of matrices, m, n and k."""
        return math.prod(self.out.shape[:-2]), self.out.shape[-2], self.out.shape[-1], self.a.shape[-1]

    @property
    def work(self) -> int:
        """In multiplications."""
        return self.out.numel * self.a.shape[-1]


class ScaledMatmul(Matmul):
    """Of float8. The route takes `a`, `b`, one float32 for each to scale it by, and any bias."""

    @property
    def kind(self) -> str:
        return "scaled matmul"


class Geometry(NamedTuple):
    """How a convolution's window moves over its input."""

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


class Convolution(NamedTuple):
    """A convolution ("fprop"), or its gradient in the input ("dgrad") or in the weight ("wgrad").

    The route takes the input and weight, the output's gradient and weight, or the input and the output's gradient, and
    then any bias. Its result may be in any memory order, and still in the opmath dtype.
    """

    kind: str
    input: Layout
    weight: Layout
    output: Layout
    geometry: Geometry
    bias: Layout | None = None

    @property
    def out(self) -> Layout:
        return {"fprop": self.output, "dgrad": self.input, "wgrad": self.weight}[self.kind]

    @property
    def taps(self) -> Shape:
        return self.weight.shape[2:]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Of fprop as a matmul: the groups, and m, n and k, which are filters, positions and a filter's values."""
        groups, filters = self.geometry.groups, self.weight.shape[0]
        return groups, filters // groups, self.output.numel // filters, self.weight.numel // filters

    @property
    def work(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_depthwise(self) -> bool:
        return self.weight.shape[1] == 1 and (self.geometry.groups > 1 or self.weight.shape[0] == 1)

    @property
    def is_matmul(self) -> bool:
        """Whether it is 1x1, with images large enough to be a matrix each."""
        geometry = self.geometry
        is_plain = max(*self.taps, *geometry.stride, geometry.groups) == 1 and not any(geometry.before + geometry.after)
        return is_plain and math.prod(self.output.shape[2:]) >= 128

    def reversed(self) -> Geometry:
        """Of the convolution by mirrored filters that gives dgrad, where all strides are 1."""
        geometry = self.geometry
        before = (gap * (taps - 1) - pad for gap, taps, pad in zip(geometry.dilation, self.taps, geometry.before))
        sizes = zip(self.input.shape[2:], self.output.shape[2:], geometry.before, strict=True)
        return geometry._replace(before=tuple(before), after=tuple(size - out + pad for size, out, pad in sizes))


class Attention(NamedTuple):
    """Scaled dot-product "attention", or its "attention backward". All layouts have the same batch dimensions.

    The route takes the scale and the `operands`. Backward takes three more after the scale: the terms of each query's
    logsumexp, its result times that result's gradient, and the gradient. It gives those of the query, key and value.
    """

    kind: str
    out: Layout
    query: Layout
    key: Layout
    value: Layout
    mask: Layout | None = None  # boolean or additive
    # int32, for each query: the first key that it sees, the end of those, and for ALiBi the key on its diagonal.
    # Neither bound may fall from one query to the next. Keys outside all spans of a tile cost nothing.
    # Packed sequences have two more: the number of the query's sequence, and the end of that sequence's queries.
    spans: Layout | None = None
    slopes: Layout | None = None  # one for each query, which times the distance is subtracted from a score (ALiBi)
    causal: bool = False  # aligned at the first key, and only without spans
    softcap: float = 0.0  # scaled products become `softcap * tanh(product / softcap)`

    @property
    def operands(self) -> list[Layout]:
        return list(filter(None, self[2:8]))

    @property
    def variant(self) -> Variant:
        packed = self.spans is not None and self.spans.shape[-1] > 3
        return Variant(self.causal, packed, bool(self.softcap), *map(bool, self[5:8]))

    @property
    def caps(self) -> list[Number]:
        """Any soft cap, as the kernels' argument after the scale."""
        return [Number(self.softcap, dtypes.opmath(self.query.dtype))] * bool(self.softcap)

    @property
    def with_logsumexp(self) -> bool:
        """Whether `out` has further columns, for the terms of each query's logsumexp."""
        return self.out.shape[-1] > self.value.shape[-1]

    @property
    def scores(self) -> int:
        return math.prod(self.query.shape[:-1]) * self.key.shape[-2]

    @property
    def work(self) -> int:
        return self.scores * (self.key.shape[-1] + self.value.shape[-1])


class Recurrence(NamedTuple):
    """A recurrent layer over whole packed sequences: "recurrence", or its "recurrence backward".

    The route takes the first row of each time, each direction's share of the gates from the input, their weights, their
    biases as one tensor, and the first state. It gives the output, the last state, and what backward needs if it
    `keeps_gates`: the gates and the state before each step. Backward takes those rows, the gradients of the output and
    of the last state, what was kept, and the weights. It gives the gradients of the gates and of the first state.
    """

    kind: str
    out: Layout  # (rows, directions, units)
    weight: Layout
    mode: str  # as `nn.RNNBase` names it
    batch: int
    is_ragged: bool  # the sequences differ in length
    keeps_gates: bool


class GroupedMatmul(NamedTuple):
    """Groups of rows, each times its own matrix. The route takes the rows, the matrices and where each group ends.

    Rows after the last group give zeros.
    """

    out: Layout
    a: Layout
    b: Layout
    kind: str = "grouped matmul"


class Resampling(NamedTuple):
    """uint8 images, resized along their rows and then their columns, in fixed point with rounding after each.

    The route takes the images, then a `bands.FixedPoint` for the rows and one for the columns.
    """

    out: Layout  # the input's is left out, since each random crop has another
    taps: int  # no result has more, along either dimension. A power of two
    step: int  # at least the distance between two results in a row, in sources. Also a power of two
    kind: str = "resampling"


class Routine(NamedTuple):
    """The LAPACK routine of that `name`, on a batch. The route takes `out`, which it overwrites, and the `others`."""

    out: Layout
    others: tuple[Layout, ...]
    name: str
    options: tuple[bool, ...]
    kind: str = "routine"


class Fourier(NamedTuple):
    """An unscaled transform along the last dimension. One of the two may be real. The route takes the input."""

    out: Layout
    input: Layout
    inverse: bool
    is_compiled: bool  # whether it is part of a call that may be replayed
    kind: str = "fft"


class GroupStatistics(NamedTuple):
    """Of (images, groups, channels, pixels), where all channels of a pixel are neighbours.

    The route takes the input and eps, and gives the means and the reciprocals of the deviations, both as `out`.
    """

    out: Layout
    input: Layout
    kind: str = "group statistics"
