"""Fisher and Yates's shuffle, whose swaps must come in order."""

from tinygrad import dtypes

from torchless.mappings.language.kernel import Array, Kernel


def shuffle(k: Kernel, order: Array, words: Array) -> None:
    """One swap for each random word."""
    with k.parallel([1]), k.loop(words.shape[0]) as at:
        other = k.settle(at + words[at].cast(dtypes.int64) % (-at + order.shape[0]))
        order[at], order[other] = order[other], order[at]
