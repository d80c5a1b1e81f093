"""The functions of `torch.nn.functional` that are compositions of other ops."""

from torchless.core.ops.nn import (
    ctc,
    embedding,
    losses,
    normalization,
    pooling,
    products,
    rearranging,
    resampling,
    stochastic,
    twins,
)
