"""Chooses and runs the kernels of the heavy primitives: products, convolutions, attention, transforms and LAPACK."""
