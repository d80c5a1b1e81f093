"""Kernels for every device."""
