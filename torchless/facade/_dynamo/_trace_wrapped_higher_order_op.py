"""Imported by transformers, for masks that it builds with `torch.vmap`."""

import contextlib


class TransformGetItemToIndex(contextlib.nullcontext[None]):
    """In PyTorch, it keeps `x[i]` from reading a batched `i` as a number. Indexing here never does."""
