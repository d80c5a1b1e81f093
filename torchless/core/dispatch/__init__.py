"""Primitives and their ATen names, and the step before kernels at which transforms, modes and subclasses sit."""
