"""Collectives that gradients flow through."""

from torch.distributed.nn.functional import all_gather, all_reduce, broadcast, reduce_scatter

__all__ = ["all_gather", "all_reduce", "broadcast", "reduce_scatter"]
