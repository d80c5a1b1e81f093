"""A loop whose count differs from one element to the next."""

from collections.abc import Callable, Sequence

from tinygrad import UOp, dtypes

from torchless.mappings.language.kernel import Kernel


def iterate(k: Kernel, count: UOp, start: Sequence[UOp], step: Callable[..., Sequence[UOp]]) -> list[UOp]:
    """Replace the values by `step(steps done, *values)`, `count` times. All have one dtype."""
    dtype = start[0].dtype
    state = k.scratch(dtype, len(start))
    for at, value in enumerate(start):
        state[at] = value
    with k.loop(count.cast(dtypes.int32)) as done:
        for at, value in enumerate(step(done.cast(dtype), *[state[at] for at in range(len(start))])):
            state[at] = value
    return [state[at] for at in range(len(start))]
