"""Moving values without changing them."""

from typing import Any

from torchless.mappings.language import runs
from torchless.mappings.language.fusable import by_runs, fusable, interleaving
from torchless.mappings.language.kernel import Array, Kernel


def store_each(k: Any, outs: tuple[Array, ...], sources: tuple[Array, ...]) -> None:
    """All have one shape."""
    shape = outs[0].shape
    if all(runs.run_length(k, shape[-1], (out, -1)) > 1 for out in outs):
        length = runs.run_length(k, shape[-1], *((array, -1) for array in (*outs, *sources)))
        with k.parallel(runs.in_runs(shape, length)) as (*outer, number):
            run = runs.Run(k, (*outer, number * length), length, shape[-1])
            for out, values in zip(outs, [source.along(run) for source in sources], strict=True):
                out.assign(run, values)
    else:
        with k.elements(shape) as index:
            for out, value in zip(outs, [source[index] for source in sources], strict=True):
                out[index] = value


@by_runs
@interleaving
@fusable(reads_once=(1,))
def store(k: Kernel, out: Array, source: Array) -> None:
    """Every elementwise op runs as this kernel, with the op as its deferred source."""
    store_each(k, (out,), (source,))


def store_kept(k: Kernel, out: Array, source: Array) -> None:
    """`store` under a name by which a replay knows that the result may be kept, and which nothing is fused with."""
    store(k, out, source)
