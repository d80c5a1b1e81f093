"""Fisher and Yates's shuffle, whose swaps must come in order."""

from torchless.mappings.language.kernel import Array, Kernel


def shuffle(k: Kernel, order: Array, distances: Array) -> None:
    with k.parallel([1]), k.loop(distances.shape[0]) as at:
        other = k.settle(at + distances[at])
        order[at], order[other] = order[other], order[at]
