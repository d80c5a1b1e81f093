"""Additions to data parallelism."""

from torch.distributed.algorithms.join import Join, Joinable, JoinHook
