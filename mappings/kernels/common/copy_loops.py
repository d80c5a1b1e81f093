"""Moving values without changing them."""

from torchless.mappings.language.fusable import fusable
from torchless.mappings.language.kernel import Array, Kernel


@fusable(reads_once=(1,))
def store(k: Kernel, out: Array, source: Array) -> None:
    """Every elementwise op runs as this kernel, with the op as its deferred source."""
    with k.elements(out.shape) as index:
        out[index] = source[index]
