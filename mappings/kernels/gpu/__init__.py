"""Kernels for GPUs alone."""
