"""The functions of `torch.nn.functional` that are compositions of other ops."""

from torchless.core.ops.nn import (
    batch_norm,
    ctc,
    dropout,
    embedding,
    gates,
    grid_sampling,
    losses,
    padding,
    pooling,
    resizing,
    torch_spellings,
)
