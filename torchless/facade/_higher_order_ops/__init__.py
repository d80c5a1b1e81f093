"""Operators of PyTorch's tracer that libraries import."""
