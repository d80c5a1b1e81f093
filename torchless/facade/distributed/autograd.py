"""Gradients across processes need RPC."""

from torch.distributed.rpc import is_available

__all__ = ["is_available"]
