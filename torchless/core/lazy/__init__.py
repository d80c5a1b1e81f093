"""Deferred elementwise work, the plans that fuse it, and the one place where kernels are launched."""
