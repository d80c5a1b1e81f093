"""Numerical helpers that other mappings build on."""
