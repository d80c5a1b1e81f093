"""What the setters at the top of `torch` set. Read them as `settings.name`."""

from torchless.engine.cpu import pool

__all__ = ["pool"]

deterministic = deterministic_warn_only = False
matmul_precision = "highest"  # a lower one permits, and does not require, faster and coarser products
interop_threads = 0
